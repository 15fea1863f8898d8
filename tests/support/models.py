"""Tiny, awkward models, and plain Transformers as the reference for them."""

import json
import string

import safetensors.torch
import tokenizers
import torch
import transformers

from paceline.config import Config
from paceline.models.families.registry import families
from paceline.models.spec import ModelSpec
from paceline.torch_utils.devices import default_device

DEVICE = default_device()
BOS, EOS, OTHER_EOS = 1, 2, 9
VOCABULARY = ["<unk>", "<s>", "</s>", *"+-=?:.", "<end>", *string.digits, *string.ascii_lowercase]
VOCABULARY += [" ", "\n", "ab"]
VOCABULARY += [f"<spare{index}>" for index in range(64 - len(VOCABULARY))]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
TEMPLATE += "{{ '=' if add_generation_prompt }}"

SHAPE = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CAPPED = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
CAPPED |= {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA3 = {"head_dim": 32, "sliding_window": 4}
GEMMA4 = GEMMA3 | {"global_head_dim": 64, "final_logit_softcapping": 2.0, "num_hidden_layers": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
GEMMA4 |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(VOCABULARY)}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIGLIP |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 128, "num_position_embeddings": 16}
TOWERS = {
    "gemma3": {"vision_config": SIGLIP, "mm_tokens_per_image": 4},
    "gemma4": {},
    "qwen3_5": {"vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"vision_config": QWEN_TOWER},
}
"""Of the kinds whose language model is one part among others."""
KINDS = {
    "qwen2": {"tie_word_embeddings": True},  # Has QKV biases.
    "qwen3": {"tie_word_embeddings": False, "head_dim": 64},
    "llama": {"tie_word_embeddings": True, "head_dim": 64, "rope_parameters": LLAMA3_ROPE},
    "gpt_neox": {"num_key_value_heads": 4},  # Has no grouped queries, and vLLM reads the key.
    "mistral": {"sliding_window": 4},
    "gemma": {"head_dim": 16},
    "gemma2": CAPPED,
    "vaultgemma": CAPPED,
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": EXPERTS
    | {"shared_expert_intermediate_size": 32, "use_sliding_window": True, "sliding_window": 4},
    "qwen3_moe": EXPERTS | {"head_dim": 64, "norm_topk_prob": True},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "phimoe": {"num_local_experts": 4, "lm_head_bias": True, "attention_bias": True},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "glm4_moe": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "head_dim": 32,
    },
    "gemma3": GEMMA3,
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "moe"],
        "num_hidden_layers": 3,
        "head_dim": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 16,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "falcon_h1": MAMBA | {"mamba_d_ssm": 256},
    "mamba2": {"num_heads": 8, "head_dim": 32, "state_size": 8, "n_groups": 2, "chunk_size": 16},
    "olmo3": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "cohere2": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 0.5, "attention_multiplier": 0.1, "residual_multiplier": 0.7},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.08},
    "gemma3_text": GEMMA3,
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
}
ON_MEGATRON = [kind for kind, one in families().items() if one.megatron_weights]
"""The contract tests run over this list, so a new family needs no edit here."""


def tiny_tokenizer(vocabulary=VOCABULARY):
    ids = {token: index for index, token in enumerate(vocabulary)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("a", "b")], unk_token="<unk>"))
    core.decoder = tokenizers.decoders.Fuse()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        chat_template=TEMPLATE,
    )


def random_model(kind, seed=0, **shape):
    torch.manual_seed(seed)
    settings, auto = SHAPE | KINDS.get(kind, {}) | shape, transformers.AutoModelForCausalLM
    if kind in TOWERS:
        settings = TOWERS[kind] | {"text_config": settings}
        auto = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = auto.from_config(config, attn_implementation="eager").eval()
    embedding = model.get_input_embeddings()
    embedding.padding_idx = None  # The pad id is the EOS: a token like any other.
    with torch.no_grad():
        embedding.weight[EOS].normal_(std=SHAPE["initializer_range"])
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Unit norms and zero biases would hide a wrong mapping.
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def save_tiny_model(folder, kind, model=None):
    (model or random_model(kind)).save_pretrained(folder)
    if kind == "phimoe":  # As it is published, and as vLLM knows it.
        rewrite_config(folder, lambda config: config.update(architectures=["PhiMoEForCausalLM"]))
    tiny_tokenizer().save_pretrained(folder)
    # No engine may obey these sampling settings, and every engine must stop at both ids.
    hostile = {"do_sample": True, "top_k": 2, "top_p": 0.3, "repetition_penalty": 3.0}
    generation = hostile | {"eos_token_id": [EOS, OTHER_EOS]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def tensors_in(folder):
    files = map(safetensors.torch.load_file, folder.glob("model*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in file.items()}


def rewrite_tensors(folder, change):
    """Lets `change` alter the dict of a model's tensors, and stores it again."""
    change(tensors := tensors_in(folder))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def rewrite_config(folder, change):
    change(config := json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))


def configure(folder, **sections):
    """A config and the spec of the model in `folder`."""
    model = {"name": str(folder), "dtype": "float32"} | sections.pop("model", {})
    config = Config(model=model, data={"train": "unused"}, reward="math", **sections)
    return config, ModelSpec.load(folder, config, DEVICE)


def plain_logprobs(model, prompt, tokens, temperature):
    """One sequence, one stock forward pass, whole logits."""
    ids = torch.tensor([[*map(int, prompt), *map(int, tokens)]], device=model.device)
    logits = model(ids).logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
