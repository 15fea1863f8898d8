"""The bookkeeping kernels of vLLM 0.35's model runner, for one token a step and no drafts.

`slots` gives each request of a batch its row in the runner's tables, and `offsets` its tokens.
"""

import torch


def _tokens(slots, offsets):
    """For each token of the batch: its request's slot, and its place among that one's tokens."""
    request = torch.repeat_interleave(offsets[: len(slots) + 1].diff().long())
    return slots[request].long(), torch.arange(len(request)) - offsets[request]


def _blocks(table, out, slots, counts, _):
    out[: len(slots)] = table[slots] * (torch.arange(table.shape[1]) < counts[slots][:, None])


def _cache_places(table, out, slots, offsets, positions, block_size, is_enabled, padding):
    out[:] = padding
    if is_enabled:
        owners = _tokens(slots, offsets)[0]
        own = positions[: len(owners)]
        out[: len(own)] = table[owners, own // block_size] * block_size + own % block_size


def _prompt_ids(out, _, slots, offsets, known, prompt_lengths, computed):
    owners, places = _tokens(slots, offsets)
    out[: len(owners)] = known[owners, (computed[owners] + places).clamp(max=known.shape[1] - 1)]


def _positions(slots, offsets, computed, positions, lengths):
    owners, places = _tokens(slots, offsets)
    positions[: len(owners)] = computed[owners] + places
    lengths[:] = 0
    lengths[: len(slots)] = computed[slots] + offsets[: len(slots) + 1].diff()


def _three_axes(out, of_prompts, shifts, slots, offsets, prompt_lengths, computed):
    owners, places = _tokens(slots, offsets)
    index, tables = computed[owners] + places, of_prompts.unflatten(0, (-1, 3)).transpose(0, 1)
    known = tables[:, owners, index.clamp(max=tables.shape[2] - 1)]
    out[:, : len(index)] = torch.where(
        index < prompt_lengths[owners], known, index + shifts[owners]
    )


def _last_ids(out, slots, sampled, offsets, lengths, prompt_lengths, *_):
    ends = offsets[1 : len(slots) + 1].long() - 1
    is_past_prompt = lengths[: len(slots)] > prompt_lengths[slots]
    out[ends] = torch.where(is_past_prompt, sampled.view(-1)[slots].to(out.dtype), out[ends])
    return ends


def _advance(slots, computed, last, _, sampled, counts, rejected, offsets, known, lengths):
    if offsets is not None:
        computed[slots] += offsets[: len(slots) + 1].diff() - rejected
    drew, tokens = slots[counts > 0].long(), sampled[counts > 0, 0]
    last.view(-1)[drew], known[drew, lengths[drew]] = tokens.to(last.dtype), tokens.to(known.dtype)
    lengths[drew] += 1


def _gumbel(logits, slots, temperatures, seeds, positions, divides, *_):
    def noise(seed, position):
        generator = torch.Generator().manual_seed((seed * 1_000_003 + position) % (1 << 63))
        return -torch.empty(logits.shape[1]).exponential_(generator=generator).log()

    noises = torch.stack([*map(noise, seeds[slots].tolist(), positions.tolist())])
    temperature = temperatures[slots][:, None]
    return (logits + noises * (temperature if divides else temperature > 0)).argmax(1)


KERNELS = {
    "gather_block_table_cpu": _blocks,
    "compute_slot_mapping_cpu": _cache_places,
    "prepare_prefill_inputs_cpu": _prompt_ids,
    "prepare_pos_seq_lens_cpu": _positions,
    "combine_sampled_and_draft_tokens_cpu": _last_ids,
    "prepare_mrope_positions_cpu": _three_axes,
    "post_update_cpu": _advance,
    "gumbel_sample_cpu": _gumbel,
}
