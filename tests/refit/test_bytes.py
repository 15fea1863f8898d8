"""Plan, packing, checksum and delta."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.errors import PacelineError
from paceline.models.hf import assign_weights, empty_model, named_weights, weight_shapes
from paceline.torch_utils.pinned import zeroed_bytes
from refit import delta
from refit.checksum import bucket_sums, digest
from refit.flatten import flatten, unflatten, views
from refit.plan import MAX_TURNS, Plan
from refit.store import LocalSnapshotStore
from tests.support.models import DEVICE, configure, random_model
from tests.support.receivers import CPU, assert_identical, awkward_weights


def packed(weights, bucket_size=1024):
    plan = Plan.of(weights.items(), bucket_size)
    flat = torch.zeros(plan.size, dtype=torch.uint8)
    flatten(plan, weights.items(), {plan.parts(1)[0]: flat})
    return plan, flat


def checksum(plan, flat):
    return digest(bucket_sums(plan, flat, flat.device))


@pytest.mark.parametrize("bucket_size", [1024, 3000, 1 << 20])
def test_tensors_return_bit_for_bit_from_one_reused_bucket(bucket_size):
    plan, flat = packed(awkward_weights(0), bucket_size)
    plan = Plan.from_proto(plan.to_proto())
    reused = torch.empty(plan.bucket_size, dtype=torch.uint8)
    buckets = (reused[: len(bucket)].copy_(bucket) for bucket in flat.split(plan.bucket_size))
    assert_identical(dict(unflatten(plan, buckets, CPU)), awkward_weights(0))
    assert_identical(dict(views(plan, flat)), awkward_weights(0))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda plan: setattr(plan.entries[0], "dtype", "load"),
        lambda plan: setattr(plan.entries[1], "offset", 0),
        lambda plan: setattr(plan, "size", 1 << 50),
        lambda plan: setattr(plan, "bucket_size", 0),
        lambda plan: setattr(plan, "shares", 0),
        lambda plan: setattr(plan, "shares", 2),
    ],
)
def test_a_malformed_plan_is_refused(spoil):
    message = packed(awkward_weights(0))[0].to_proto()
    spoil(message)
    with pytest.raises(PacelineError, match="malformed"):
        Plan.from_proto(message)


def test_a_missing_head_is_right_when_tied_and_an_error_when_not(models):
    def plan_without_head(kind):
        weights = random_model(kind).state_dict().items()
        return Plan.of([(n, t) for n, t in weights if n != "lm_head.weight"], 1024)

    plan_without_head("qwen2").check_covers(weight_shapes(configure(models("qwen2"))[1]))
    with pytest.raises(PacelineError, match=r"lacks the tensor lm_head\.weight"):
        plan_without_head("qwen3").check_covers(weight_shapes(configure(models("qwen3"))[1]))


def test_a_persistent_fp32_buffer_keeps_its_precision_in_a_bf16_model(models):
    sent, spec = (
        random_model("qwen3").bfloat16(),
        configure(models(), model={"dtype": "bfloat16"})[1],
    )
    received = empty_model(spec, CPU)
    sent.register_buffer("router_bias", torch.tensor([1.001]))
    received.register_buffer("router_bias", torch.zeros(1, dtype=torch.bfloat16))
    assign_weights(received, views(*packed(dict(named_weights(sent)))))
    assert torch.equal(received.router_bias, torch.tensor([1.001]))
    assert received.lm_head.weight.dtype == torch.bfloat16


def noise(size):
    return torch.randint(256, [size], dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


PLAN, FLAT = packed({"w": noise(4 * 4096)}, 4096)


def test_the_checksum_is_the_same_on_every_device_and_release():
    assert (
        checksum(PLAN, (torch.arange(PLAN.size) * 7 % 251).byte().to(DEVICE))
        == "997c38803c7253174e419d340dfbd67f"
    )


@given(st.sets(st.integers(0, 8 * PLAN.size - 1), min_size=1, max_size=4))
def test_the_checksum_notices_flipped_bits(bits):
    spoiled = FLAT.clone()
    for bit in bits:
        spoiled[bit // 8] ^= 1 << bit % 8
    assert checksum(PLAN, spoiled) != checksum(PLAN, FLAT)


def test_the_checksum_notices_top_bits_that_cancel_in_a_column():
    spoiled = FLAT.clone()
    spoiled[[7, 1024 + 7]] ^= 0x80
    assert checksum(PLAN, spoiled) != checksum(PLAN, FLAT)


@pytest.mark.parametrize("unit", [4096, 1024, 8, 2], ids=["buckets", "rows", "words", "weights"])
@pytest.mark.parametrize("order", [[1, 0, 2, 3], [0, 0, 2, 3], [0, 1, 3, 2]])
def test_the_checksum_notices_reordering_and_repeats(unit, order):
    spoiled = FLAT.clone()
    spoiled.view(-1, unit)[:4] = FLAT.view(-1, unit)[order]
    assert checksum(PLAN, spoiled) != checksum(PLAN, FLAT)


@pytest.mark.parametrize("fraction", [0, 0.001, 0.02, 0.5, 1])
def test_a_delta_is_lossless_across_blocks_and_buckets(fraction):
    size = 2 * 255 * 7
    base = FLAT.to(DEVICE, copy=True)
    changed = torch.rand(len(base) // 2, generator=torch.Generator().manual_seed(1)) < fraction
    new = (base.view(torch.int16) + 257 * changed.to(DEVICE, torch.int16)).view(torch.uint8)
    encoded = delta.encode(base, new, size, limit=1 << 30)
    assert len(encoded) == 33 + 3 * changed.sum()
    assert delta.encode(base, new, size, limit=len(encoded) - 1) is None
    delta.apply(base, encoded, size)
    assert torch.equal(base, new)


def test_a_delta_that_is_cut_short_is_refused():
    with pytest.raises(ValueError, match="cut short"):
        delta.apply(FLAT.clone(), delta.encode(FLAT, FLAT + 1, 4096, 1 << 30)[:-1], 4096)


@pytest.mark.parametrize(("ranks", "shares"), [(2, 1), (50, 1), (1, 2), (2, 3), (4, 4), (7, 2)])
def test_parts_join_into_shares_with_their_checksum_and_delta(monkeypatch, ranks, shares):
    monkeypatch.setattr("refit.store.MAX_DELTA_FRACTION", 2)
    plan = Plan.of(awkward_weights(0).items(), 2048, shares)
    stores = [LocalSnapshotStore(plan, CPU, None, rank, ranks) for rank in range(ranks)]

    def received(slot, base=None):
        pieces = [[] for _ in range(shares)]
        for part in plan.parts(ranks):
            data = stores[part.rank].read(slot, base, part, 0, 1 << 30)
            pieces[part.share].append(torch.from_numpy(data))
        return [torch.cat(share) for share in pieces]

    for slot in 0, 1:
        sums = b"".join(store.fill(slot, awkward_weights(slot).items) for store in stores)
        assert sums == b"".join(bucket_sums(plan, share, CPU) for share in received(slot))
        slices = zip(
            *(share.split(plan.bucket_size // shares) for share in received(slot)), strict=True
        )
        assert_identical(dict(unflatten(plan, map(torch.cat, slices), CPU)), awkward_weights(slot))
    assert None not in [store.encode(1, 0) for store in stores]
    for old, changes, new in zip(received(0), received(1, 0), received(1), strict=True):
        delta.apply(old, changes, plan.bucket_size)
        assert torch.equal(old, new)


@pytest.mark.parametrize(
    ("ranks", "shares", "senders"), [(1, 8, 1), (4, 8, 4), (16, 4, 16), (256, 8, 8 * MAX_TURNS)]
)
def test_senders_take_equal_loads_and_are_spread_over_the_trainer(ranks, shares, senders):
    plan, loads = Plan((), 1 << 36, 1 << 28, shares), Counter()
    for part in plan.parts(ranks):
        loads[part.rank] += part.size
    assert loads == dict.fromkeys(range(0, ranks, ranks // senders), plan.size // senders)


@pytest.mark.gpu
def test_host_memory_is_pinned_outside_torchs_cache_which_would_round_it_up():
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    for _ in range(2):  # The second may get the address that the first gave back.
        assert zeroed_bytes((1 << 24) + 1024, CPU, DEVICE).is_pinned()
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) == before
