"""Tiny image-text models, and stock Transformers as the reference for them."""

import base64
import contextlib
import functools
import io
import json
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from tests.support.models import DELTA_NET, EOS, SHAPE, VOCABULARY, tiny_tokenizer

START, END, CELL, VIDEO = range(60, 64)
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}{% endfor %}{{ '=' if add_generation_prompt }}"
)

MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
INTERLEAVED = {"head_dim": 32, "rope_parameters": MROPE | {"mrope_interleaved": True}}
HALF = {"partial_rotary_factor": 0.5}
GRID_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 48, "num_heads": 2}
GRID_TOWER |= {"patch_size": 4, "out_hidden_size": 128, "initializer_range": 0.08}
VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
VIT |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4, "initializer_range": 0.08}
SQUARE = {"height": 16, "width": 16}
QWEN = {
    "tokens": QWEN_TOKENS,
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "config": {
        "video_token_id": VIDEO,
        "vision_start_token_id": START,
        "vision_end_token_id": END,
    },
    "pixels": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}),
}
TILES = {
    "tokens": [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    + ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"],
    "marker": "<image>",
    "text": {"model_type": "llama"},
    "tower": VIT,
    "config": {"scale_factor": 2},
    "pixels": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
    "processor": {"image_seq_len": 4},
}
GEMMA4 = {
    "tokens": [
        "<|audio>",
        "<audio|>",
        "<|audio|>",
        "<|image>",
        "<image|>",
        "<|image|>",
        "<|video|>",
    ],
    "named": {"boi_token": START, "eoi_token": END, "image_token": CELL}
    | {"audio_token": 59, "boa_token": 57, "eoa_token": 58},
    "marker": "<|image|>",
    "text": {
        "head_dim": 16,
        "global_head_dim": 16,
        "sliding_window": 40,
        "use_bidirectional_attention": "vision",
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 8,
        "pad_token_id": 0,
    },
    "tower": VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256},
    "config": {"video_token_id": VIDEO, "audio_token_id": 59},
    "pixels": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
}
KINDS = {
    "qwen2_5_vl": QWEN
    | {
        "text": {"rope_parameters": MROPE},
        "tower": GRID_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": QWEN
    | {
        "text": INTERLEAVED,
        "tower": GRID_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        "config": QWEN["config"] | {"tie_word_embeddings": True},
    },
    "qwen3_5": QWEN
    | {
        "text": DELTA_NET
        | {"rope_parameters": INTERLEAVED["rope_parameters"] | HALF | {"mrope_section": [3, 3, 2]}},
        "tower": GRID_TOWER | {"num_position_embeddings": 16},
    },
    "gemma3": {
        "tokens": ["<start_of_image>", "<end_of_image>", "<image_soft_token>", "<unused>"],
        "named": {"boi_token": START, "eoi_token": END, "image_token": CELL},
        "marker": "<start_of_image>",
        "text": {
            "head_dim": 32,
            "sliding_window": 6,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "tower": VIT | {"vision_use_head": False},
        "config": {"mm_tokens_per_image": 4, "boi_token_index": START, "eoi_token_index": END},
        "pixels": ("Gemma3", {"size": SQUARE}),
        "processor": {"image_seq_length": 4},
    },
    "idefics3": TILES,
    "qwen2_vl": QWEN
    | {
        "text": {"rope_parameters": MROPE},
        "tower": {"depth": 2, "embed_dim": 64, "hidden_size": 128, "num_heads": 2, "patch_size": 4},
    },
    "glm4v": {
        "tokens": ["<|begin_of_image|>", "<|end_of_image|>", "<|image|>", "<|video|>"],
        "marker": "<|begin_of_image|><|image|><|end_of_image|>",
        "text": {"rope_parameters": MROPE | HALF | {"mrope_section": [2, 3, 3]}},
        "tower": GRID_TOWER | {"image_size": 16},
        "config": {"video_token_id": VIDEO},
        "pixels": ("Glm4v", QWEN["pixels"][1]),
    },
    "llava": {
        "tokens": ["<image>", "<unused>"],
        "marker": "<image>",
        "text": {"model_type": "llama"},
        "tower": VIT | {"model_type": "clip_vision_model"},
        "pixels": ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": SQUARE}),
        "processor": {
            "patch_size": 4,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        },
    },
    "mistral3": {
        "tokens": ["[IMG_BREAK]", "[IMG_END]", "[IMG]", "<unused>"],
        "marker": "[IMG]",
        "torchvision": True,
        "text": {"model_type": "mistral", "sliding_window": None},
        "tower": VIT | {"model_type": "pixtral", "image_size": 48, "head_dim": 16},
        "pixels": ("Pixtral", {"size": {"longest_edge": 48}, "patch_size": 4}),
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    },
    "internvl": {
        "tokens": ["<img>", "</img>", "<IMG_CONTEXT>", "<video>"],
        "named": {"start_image_token": START, "end_image_token": END}
        | {"context_image_token": CELL, "video_token": VIDEO},
        "marker": "<IMG_CONTEXT>",
        "text": {"model_type": "qwen2"},
        "tower": VIT,
        "config": {"image_seq_length": 4},
        "pixels": ("GotOcr2", {"size": SQUARE, "max_patches": 4}),
        "processor": {"image_seq_length": 4},
    },
    "gemma4": GEMMA4,
    "lfm2_vl": {
        "tokens": [f"<|img_row_{row}_col_{column}|>" for row in (1, 2) for column in (1, 2)]
        + ["<|image_start|>", "<|image_end|>", "<image>", "<|img_thumbnail|>"],
        "marker": "<image>",
        "text": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}
        | {"conv_dim": 128, "block_dim": 128},
        "tower": VIT | {"num_patches": 16, "vision_use_head": False},
        "torchvision": True,
        "config": {"projector_hidden_size": 32},
        "pixels": (
            "Lfm2Vl",
            {"encoder_patch_size": 4, "tile_size": 16, "max_tiles": 4}
            | {"min_image_tokens": 2, "max_image_tokens": 8},
        ),
    },
}
"""For each `model_type`: the special tokens that end its vocabulary, what its template writes for
an image, and the settings of its parts."""


def random_vl_model(kind, seed=0, **text):
    torch.manual_seed(seed)
    own, text = KINDS[kind], SHAPE | KINDS[kind]["text"] | text
    outputs = {"out_hidden_size": text["hidden_size"]} if "out_hidden_size" in own["tower"] else {}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text,
        vision_config=own["tower"] | outputs,
        image_token_id=CELL,
        **own.get("config", {}),
    )
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config, attn_implementation="eager").eval()
    model.get_input_embeddings().padding_idx = None
    model.get_input_embeddings().weight.data[EOS].normal_(std=0.08)
    for parameter in model.parameters():
        if not parameter.any():  # Gemma's projector starts at zero, and would hide every image.
            parameter.data.normal_(std=0.08)
    return model


def stock_processor(kind, **pixel_settings):
    """The model's own processor, but for its part for video, which needs torchvision."""
    own, newlines = KINDS[kind], ["\n" * count for count in (2, 3, 4)]
    vocabulary = VOCABULARY[: 61 - len(own["tokens"])] + newlines + own["tokens"]
    tokenizer = tiny_tokenizer(vocabulary)
    tokenizer.add_tokens(newlines)
    tokenizer.add_tokens(own["tokens"], special_tokens=True)
    named = {name: vocabulary[index] for name, index in own.get("named", {}).items()}
    tokenizer._set_model_specific_special_tokens(named)
    tokenizer.init_kwargs |= named
    tokenizer.chat_template = TEMPLATE.replace("MARKER", own["marker"])
    name, settings = own["pixels"]
    pixels = getattr(transformers, f"{name}ImageProcessorPil", None)
    pixels = (pixels or getattr(transformers, f"{name}ImageProcessor"))(**settings | pixel_settings)
    stock = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[kind]]
    parts = dict.fromkeys(stock.get_attributes()) | own.get("processor", {})
    with mock.patch.object(stock, "check_argument_for_proper_class"):
        return stock(**parts | {"image_processor": pixels, "tokenizer": tokenizer})


def save_vl_model(folder, kind, model=None):
    (model or random_vl_model(kind)).save_pretrained(folder)
    processor = stock_processor(kind)
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    if settings := KINDS[kind].get("processor"):
        (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


def encoded(pixels, format="PNG", **options):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def noise(height, width):
    return encoded(np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8))


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def stock_inputs(processor, text, files):
    """From the files as they are, through Transformers' own resizing."""
    pictures = [[PIL.Image.open(io.BytesIO(file)) for file in files]] if files else None
    return processor(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt")


_cached_processor = functools.cache(stock_processor)


def stock_logprobs(model, prompt, files, tokens, temperature):
    """One sequence through the whole stock model, with its own positions and masks."""
    ids = torch.tensor([[*map(int, prompt), *map(int, tokens)]])
    is_sampled, inputs = torch.arange(ids.shape[1]) >= len(prompt), {}
    if files:
        processor = _cached_processor(model.config.model_type)
        inputs = dict(stock_inputs(processor, processor.image_token * len(files), files))
        del inputs["attention_mask"], inputs["input_ids"]
        types = ((ids == CELL) & ~is_sampled).long()
        inputs |= {name: types for name in inputs if name.endswith("token_type_ids")}
    model.model.rope_deltas = None
    # The stock forward pass takes even a sampled placeholder for an image's, so it sees none.
    with contextlib.ExitStack() as hooks:
        for module in model.get_decoder().modules():
            if isinstance(module, torch.nn.Embedding):
                restore = module.register_forward_pre_hook(lambda _, x: ids.where(is_sampled, x[0]))
                hooks.enter_context(restore)
        logits = model(input_ids=ids.masked_fill(is_sampled, 0), use_cache=False, **inputs).logits
    logprobs = (logits[0, len(prompt) - 1 : -1].float() / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0]


def kinds(*quick):
    """Every kind as a test's parameter. All but the `quick` ones are marked slow."""
    is_missing = not transformers.utils.is_torchvision_available()
    skip = pytest.mark.skipif(is_missing, reason="its processor needs torchvision")
    return [
        pytest.param(
            kind, marks=[pytest.mark.slow] * (kind not in quick) + [skip] * ("torchvision" in own)
        )
        for kind, own in KINDS.items()
    ]
