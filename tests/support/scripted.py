"""A byte tokenizer, and a real model that always gives one reply."""

import itertools

import tokenizers
import torch
import transformers

TURNS = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}<end>{% endfor %}"
    "{{ '<go>' if add_generation_prompt }}"
)


def byte_tokenizer(template=TURNS, words=(), special=()):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<end>", "<pad>", "<go>", *special])
    core.add_tokens([word for word in words if word not in special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<pad>", chat_template=template
    )


def save_scripted_model(folder, pieces, template=TURNS, special=(), follows=None):
    """Saves a Llama that follows `<go>` with `pieces`, which are one token each, and `<end>`.

    `follows` maps other tokens to the one that comes after each.
    """
    chain = ["<go>", *pieces, "<end>"]
    follows = dict(itertools.pairwise(chain)) | (follows or {})
    tokenizer = byte_tokenizer(template, [w for w in follows.values() if w != "<end>"], special)
    size = 16 * (len(tokenizer) // 16 + 1)
    shape = {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=size, hidden_size=size, eos_token_id=tokenizer.eos_token_id, **shape
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(weight.ndim == 1)
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    before, after = map(tokenizer.convert_tokens_to_ids, (list(follows), list(follows.values())))
    model.lm_head.weight[after, before] = 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
