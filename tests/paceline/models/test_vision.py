"""A prompt's images as tokens, their limits, and the models that are refused them."""

import json

import pytest
import torch
import transformers

from paceline.config.schema import ModelConfig
from paceline.errors import PacelineError
from paceline.images import Image, ImageError, separate
from paceline.models.chat import encode_with_images
from paceline.models.spec import ModelSpec
from tests.support.models import DEVICE, SHAPE, VOCABULARY, configure, tiny_tokenizer
from tests.support.vision import (
    CELL,
    END,
    START,
    VIT,
    kinds,
    noise,
    random_vl_model,
    save_vl_model,
    stock_inputs,
    stock_processor,
)

PROMPT, FILES = "a\n<image><image>\nb", [noise(17, 50), noise(90, 70)]


def seeing(folder, **model):
    return configure(folder, model={"images": True} | model)[1]


@pytest.mark.parametrize("kind", kinds("qwen3_5", "gemma3", "idefics3"))
def test_a_replica_and_the_trainer_make_the_processors_own_tokens_and_pixels(tmp_path, kind):
    spec, processor = seeing(save_vl_model(tmp_path / "whole", kind)), stock_processor(kind)
    messages = separate(PROMPT, FILES)[0]
    text = spec.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    processor.tokenizer = spec.tokenizer
    expected = stock_inputs(processor, text, FILES)
    spec.save_without_weights(tmp_path / "sent")
    for one in spec, seeing(tmp_path / "sent"):
        tokens, images = encode_with_images(one, PROMPT, FILES)
        assert tokens == expected["input_ids"][0].tolist()
        found = one.vision.multimodal_inputs([(tokens, images, 0, len(tokens))])
        assert torch.equal(found.images.pixel_inputs["pixel_values"], expected["pixel_values"])
        assert len(found.bidirectional_spans) == (2 if kind in ("gemma3", "gemma4") else 0)


@pytest.mark.parametrize("kind", kinds("qwen3_5", "idefics3"))
def test_an_image_is_scaled_to_the_limit_unless_the_model_has_one_size(tmp_path, kind):
    save_vl_model(tmp_path, kind)
    free, limited = (seeing(tmp_path, max_image_tokens=most).vision for most in (1280, 9))
    usual, found = (one.num_image_tokens(one.open(FILES[1])) for one in (free, limited))
    if kind in ("gemma3", "llava", "gemma4"):
        assert found == usual and limited.open(FILES[1]).height == 90
    else:
        assert 4 <= found <= 9 < usual


def test_an_image_is_found_by_its_whole_run_and_any_other_placeholder_is_text(tmp_path):
    vision = seeing(save_vl_model(tmp_path, "qwen3_vl")).vision
    image = vision.open(noise(16, 24))
    turn = vision.expand([START, CELL, END], [image])
    tokens = [*turn, CELL, 7, *turn]  # A reply between two turns holds a sampled placeholder.
    assert [*vision.spans(tokens, [image] * 2)] == [(1, 7), (11, 17)]
    later = vision.multimodal_inputs([(tokens, [image] * 2, 8, 20)])
    assert later.is_image.nonzero()[0].tolist() == [*range(3, 9)]
    assert later.images.tokens.count(CELL) == 6
    assert later.mrope_deltas[:, -1].tolist() == [-6] * 3
    vision.check(tokens, [image] * 2)
    for wrong, images, cause in [
        (turn, [image] * 2, "do not match"),
        (turn[:-1], [image], "cannot end within"),
        (turn, [Image.blank(17, 24)], "no image of 24 x 17"),
        (turn, [Image.blank(2048, 2048)], "a size that the model lacks"),
    ]:
        with pytest.raises(ImageError, match=cause):
            vision.check(wrong, images)


def test_a_prompts_text_cannot_add_to_an_images_tokens(tmp_path):
    spec = seeing(save_vl_model(tmp_path, "gemma3"))
    with pytest.raises(ImageError, match="text holds the model's image token"):
        encode_with_images(spec, "<image_soft_token>", FILES)


@pytest.mark.parametrize(
    ("kind", "pixels", "settings", "cause"),
    [
        ("mllama", "Mllama", {}, "cross-attention"),
        ("paligemma", "Siglip", {"image_seq_length": 16}, "marks more than each image"),
    ],
)
def test_a_model_that_reads_images_otherwise_is_refused_them(
    tmp_path, kind, pixels, settings, cause
):
    parts = {"text_config": dict(SHAPE), "vision_config": dict(VIT), "image_token_index": 62}
    transformers.AutoConfig.for_model(kind, **parts).save_pretrained(tmp_path)
    tokenizer = tiny_tokenizer([*VOCABULARY[:62], "<image>", "<|image|>"])
    tokenizer.add_tokens(["<image>", "<|image|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    settings = settings | {"image_processor_type": f"{pixels}ImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(PacelineError, match=f"{kind} model takes no images here: .*{cause}"):
        seeing(tmp_path)


def test_a_run_takes_images_unasked_only_if_the_model_has_no_form_for_text(tmp_path):
    both, only = (save_vl_model(tmp_path / kind, kind) for kind in ("qwen3_5", "idefics3"))
    assert configure(only)[1].vision
    assert ModelSpec.of(both, ModelConfig(name=str(both)), DEVICE, 99).vision  # As `serve` does.
    assert "set model.images=true" in configure(both)[1].why_no_images
    for path in only.glob("*processor_config.json"):
        path.unlink()
    assert "has no preprocessor_config.json" in configure(only)[1].why_no_images


def test_a_model_on_the_slow_path_is_refused_images(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
    model = random_vl_model("llava", rope_parameters=rope, max_position_embeddings=16)
    with pytest.raises(PacelineError, match="llava model takes no images here"):
        seeing(save_vl_model(tmp_path, "llava", model))
