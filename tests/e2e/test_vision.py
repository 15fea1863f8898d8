"""Images through `train`, `generate` and `serve`."""

import functools
import http.server
import json
import threading

import numpy as np
import openai
import pytest
import torch

from tests.support.history import check_history
from tests.support.probe import LIMIT
from tests.support.project import write_rows
from tests.support.serving import Served
from tests.support.vision import (
    CELL,
    END,
    START,
    data_url,
    encoded,
    noise,
    random_vl_model,
    save_vl_model,
    stock_logprobs,
)

pytestmark = pytest.mark.slow

COLOURS = "rgb"
REWARD = """
def named(completions, answer, **columns):
    return [float(text == truth) for text, truth in zip(completions, answer)]
"""


def write_colours(root, name, count, rng):
    """Every row has the same text, and sizes say nothing, so a blind model gets a third right."""
    rows = []
    for index in range(count):
        pixels = rng.integers(0, 90, (*rng.integers(14, 28, 2), 3), np.uint8)
        pixels[..., index % 3] += 160
        (root / f"{name}-{index}.png").write_bytes(encoded(pixels))
        rows.append({"prompt": "?", "image": f"{name}-{index}.png", "answer": COLOURS[index % 3]})
    write_rows(root / f"{name}.jsonl", rows)


@pytest.mark.parametrize("family", ["qwen3_5", "idefics3"])
def test_grpo_learns_to_name_the_colour(project, family):
    rng = np.random.default_rng(0)
    write_colours(project.root, "train", 96, rng)
    write_colours(project.root, "eval", 30, rng)
    (project.root / "colours.py").write_text(REWARD)
    project.set(
        {
            "model.name": str(save_vl_model(project.root / "vl", family)),
            "data.eval": "eval.jsonl",
            "reward": "colours.py:named",
            "grpo": {"steps": 40, "prompts_per_step": 6, "group_size": 64, "max_lag": 0},
            "sampling": {"max_new_tokens": 1},
            "trainer.lr": 3e-4,
            "eval.samples": 4,
        }
    )
    project.train().finish()
    check_history(project)
    first, *steps = project.metrics()
    print(f"held-out reward {first['eval/reward']:.2f} -> {steps[-1]['eval/reward']:.2f}")
    assert first["eval/reward"] < 0.1 and steps[-1]["eval/reward"] > 0.8
    assert all(row["mismatch/token_mult_prob_error"] < LIMIT for row in steps)

    command = ["generate", "--model", project.folder.root, "--max-tokens", 1, "--temperature", 0]
    project.start(*command, "--input", "eval.jsonl", "--output", "out.jsonl").finish()
    lines = list(map(json.loads, (project.root / "out.jsonl").read_text().splitlines()))
    assert np.mean([line["completion"] == line["answer"] for line in lines]) > 0.8
    one = project.start(*command, "--prompt", "?", "--image", "eval-1.png").finish()
    assert one.splitlines()[-1] == lines[1]["completion"]


def ask(served, url, **options):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "a"}]
    reply = served.client.chat.completions.create(
        model="vl",
        messages=[{"role": "user", "content": content}],
        **{"max_tokens": 1, "temperature": 0, "logprobs": True} | options,
    )
    return reply.usage.prompt_tokens, reply.choices[0].logprobs.content[0].logprob


def test_a_server_opens_and_fetches_only_what_it_was_allowed_to(project):
    png, fetched = noise(16, 24), []
    (shown := project.root / "shown").mkdir()
    for path in shown / "a.png", project.root / "secret.png":
        path.write_bytes(png)
    (shown / "link.png").symlink_to(project.root / "secret.png")

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            fetched.append(self.path)

    files = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=shown))
    threading.Thread(target=files.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{files.server_port}/a.png"
    model = ["--model", save_vl_model(project.root / "vl", "qwen2_5_vl"), "--name", "vl"]
    model += ["--engine", "transformers", "--dtype", "float32"]
    closed = Served(project, *model)
    opened = Served(project, *model, "--allow-image-dir", shown, "--allow-image-host", "127.0.0.1")

    prompt, reference = [1, START, *[CELL] * 6, END, 20, 5], random_vl_model("qwen2_5_vl")
    with torch.no_grad():
        best = max(float(stock_logprobs(reference, prompt, [png], [t], 1)) for t in range(64))
    expected = (len(prompt), pytest.approx(best, abs=1e-3))
    assert ask(closed, data_url(png), n=2) == expected
    for served, source, cause in [
        (closed, url, "--allow-image-host"),
        (closed, str(shown / "a.png"), "--allow-image-dir"),
        (closed, data_url(png[:200]), "cannot decode"),
        (closed, data_url(b"text"), "none of PNG"),
        (opened, url.replace("127.0.0.1", "localhost"), "--allow-image-host"),
        (opened, "../secret.png", "--allow-image-dir"),
        (opened, "link.png", "--allow-image-dir"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(served, source)
    assert not fetched
    for source in url, "a.png", (shown / "a.png").as_uri():
        assert ask(opened, source) == expected
    files.shutdown()
