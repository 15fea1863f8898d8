"""Images in data: every way to write one, and every way for one to be wrong."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from paceline import images
from paceline.checks.preflight import preflight
from paceline.config.schema import DataConfig
from paceline.data import Rows, read_rows
from paceline.data.pictures import refuse_images
from paceline.errors import PacelineError
from tests.support.models import configure
from tests.support.project import write_rows
from tests.support.vision import CELL, END, START, data_url, encoded, noise, save_vl_model
from trainer_svc.rollouts.prompts import Prompts

PNG = noise(16, 24)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return configure(save_vl_model(tmp_path_factory.mktemp("vl"), "qwen3_vl"))[1]


def prompts_of(path, spec):
    settings = DataConfig(train=str(path))
    return Prompts(read_rows(str(path), settings), spec, settings)


def chat(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "a"}]}]


def test_paths_bytes_and_data_urls_in_columns_and_in_messages_give_one_prompt(tmp_path, spec):
    (tmp_path / "my pictures").mkdir()
    (tmp_path / (path := "my pictures/é.png")).write_bytes(PNG)
    write_rows(
        tmp_path / "rows.jsonl",
        [
            {"prompt": "a", "image": path},
            {"prompt": "<image>a", "images": [data_url(PNG)]},
            {"prompt": chat({"type": "image"}), "images": [{"path": path}]},
            {"prompt": chat({"type": "image", "image": path})},
            {"prompt": chat({"type": "image_url", "image_url": {"url": data_url(PNG)}})},
        ],
    )
    (tmp_path / "rows.csv").write_text(f"prompt,image\na,{path}\n")
    rows = [{"prompt": "a", "image": {"bytes": PNG, "path": "gone.png"}, "images": None}]
    rows += [{"prompt": "a", "image": None, "images": [PNG]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")

    found = prompts_of(tmp_path / "rows.*", spec).all()
    assert len(found) == 8
    assert {tuple(p.tokens) for p in found} == {(1, START, *[CELL] * 6, END, 20, 5)}
    assert {image.rgb for p in found for image in p.images} == {spec.vision.open(PNG).rgb}
    assert not any("base64" in json.dumps(p.row) for p in found)  # The pixels travel only once.


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "gone.png"}, "prompt 1: .*gone.png: No such file"),
        ({"image": "rows.jsonl"}, "none of PNG"),
        ({"image": "http://127.0.0.1:9/a.png"}, "URLs are not fetched"),
        ({"image": "data:image/png;base64,!"}, "not base64"),
        ({"image": 7}, "a path, bytes or a data URL"),
        ({"images": [data_url(PNG)] * 17}, "16 images"),
        ({"images": [data_url(PNG)], "prompt": "<image><image>"}, "no image for it"),
        ({"images": [data_url(PNG)] * 2, "prompt": "<image>"}, "more images than"),
        ({"image": data_url(encoded(np.zeros((1, 300), np.uint8)))}, "aspect ratio"),
    ],
)
def test_a_bad_image_is_found_before_the_run(project, spec, row, cause):
    write_rows(project.root / "rows.jsonl", [{"prompt": "a"}, {"prompt": "a"} | row])
    project.set({"model.name": str(spec.folder), "data.train": "rows.jsonl"})
    with pytest.raises(PacelineError, match=cause):
        preflight(project.config())


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"image": "ubuntu:24.04"}, None),
        ({"image": data_url(PNG)}, True),
        ({"prompt": chat({"type": "image", "image": data_url(PNG)})}, True),
    ],
)
def test_images_in_the_data_turn_the_tower_on(project, models, row, expected):
    write_rows(project.root / "rows.jsonl", [{"prompt": "a"}, {"prompt": "a"} | row])
    project.set({"model.name": str(models("qwen3_5")), "data.train": "rows.jsonl"})
    assert preflight(config := project.config()).resolve(config).model.images is expected


def test_an_image_of_too_many_pixels_is_refused_by_its_header(spec):
    huge = encoded(np.zeros((8200, 8200), bool))
    with pytest.raises(images.ImageError, match="67,108,864 pixels"):
        spec.vision.open(huge[:100])


def test_a_photo_is_turned_upright_and_glass_is_white(spec):
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:, 16:] = 255
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"
    photo = spec.vision.open(encoded(pixels, "JPEG", exif=exif))
    assert (photo.height, photo.width) == (32, 16)
    assert photo.rgb[16 * 3 - 1] < 9 and photo.rgb[-16 * 3] > 246
    assert set(spec.vision.open(encoded(np.zeros((16, 16, 4), np.uint8))).rgb) == {255}


def test_a_row_from_outside_opens_no_path_and_a_text_model_takes_no_image(tmp_path, spec, models):
    (tmp_path / "a.png").write_bytes(PNG)
    write_rows(path := tmp_path / "rows.jsonl", [{"prompt": "a", "image": "ubuntu:24.04"}])
    with pytest.raises(PacelineError, match="must be a data URL"):
        prompts_of(path, spec).encoded(0, 0, {"prompt": "a", "image": str(tmp_path / "a.png")})
    blind = prompts_of(path, configure(models())[1])
    assert blind.all()[0].row["image"] == "ubuntu:24.04"
    part = {"type": "image", "image": data_url(PNG)}
    for row in {"prompt": chat(part)}, {"prompt": "a", "image": data_url(PNG)}:
        with pytest.raises(PacelineError, match="takes no images"):
            blind.encoded(0, 0, row)


@pytest.mark.parametrize("is_inline", [False, True])
def test_a_text_model_is_refused_a_picture_but_not_a_containers_name(tmp_path, is_inline):
    (path := tmp_path / "noise.png").write_bytes(PNG)
    rows = [{"prompt": "1"}, {"prompt": "2", "image": "python:3.12"}]
    refuse_images("rows", Rows("", rows))
    picture = {"prompt": "3", "images": [data_url(PNG) if is_inline else str(path)]}
    with pytest.raises(PacelineError, match="rows: prompt 2 has an image"):
        refuse_images("rows", Rows("", [*rows, picture]))
