"""Tiny vision-language models, and stock Transformers as the reference for them."""

import base64
import io

import numpy as np
import PIL.Image
import torch
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.models import EOS, SHAPE, VOCABULARY, tiny_tokenizer

SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
START, END, CELL, VIDEO = range(60, 64)
PATCH = 4
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<|vision_start|><|image_pad|><|vision_end|>' "
    "if p.type == 'image' else p.text }}{% endfor %}{% endif %}{% endfor %}"
    "{{ '=' if add_generation_prompt }}"
)
TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 48, "num_heads": 2}
TOWER |= {"patch_size": PATCH, "out_hidden_size": 128, "initializer_range": 0.08}
TOWERS = {
    "qwen2_5_vl": TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    "qwen3_vl": TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}


def random_vl_model(family, seed=0):
    torch.manual_seed(seed)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    text = {"rope_parameters": rope} | SHAPE
    if family == "qwen3_vl":
        text |= {"head_dim": 32, "rope_parameters": rope | {"mrope_interleaved": True}}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=TOWERS[family],
        image_token_id=CELL,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
        tie_word_embeddings=family == "qwen3_vl",
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.get_input_embeddings().padding_idx = None
    model.get_input_embeddings().weight.data[EOS].normal_(std=0.08)
    return model


def processor():
    size = {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}
    return Qwen2VLImageProcessorPil(patch_size=PATCH, size=size)


def save_vl_model(folder, family, model=None):
    (model or random_vl_model(family)).save_pretrained(folder)
    tokenizer = tiny_tokenizer(VOCABULARY[:START] + SPECIAL)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    processor().save_pretrained(folder)
    return folder


def encoded(pixels, format="PNG", **options):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def noise(height, width):
    return encoded(np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8))


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def stock_inputs(ids, files):
    """From the files as they are, through Transformers' own resizing and positions."""
    if not files:
        return {"input_ids": ids}
    pictures = [PIL.Image.open(io.BytesIO(file)) for file in files]
    seen = processor()(pictures, return_tensors="pt")
    return {"input_ids": ids, "mm_token_type_ids": (ids == CELL).int(), **seen}


def stock_logprobs(model, prompt, files, tokens, temperature):
    ids = torch.tensor([[*map(int, prompt), *map(int, tokens)]])
    inputs = stock_inputs(ids, files)
    if files:  # The stock forward pass takes every image token for a cell, even a sampled one.
        inputs["mm_token_type_ids"][0, len(prompt) :] = 0
        mask = inputs["mm_token_type_ids"].bool()[..., None]
        model.model.get_placeholder_mask = lambda *_, **__: (mask, None)
    model.model.rope_deltas = None
    logits = model(**inputs).logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
