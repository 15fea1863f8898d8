"""`paceline serve` under load, under bad requests, and beside a live run."""

import asyncio
import gc
import http.client
import json
import shutil

import openai
import pytest

from paceline.net import http as server
from rollout_svc.engines.base import Request
from rollout_svc.inference import AsyncModel
from rollout_svc.openai.app import App
from rollout_svc.openai.backend import Backend
from tests.support.project import wait_until
from tests.support.rig import used_kv_pages
from tests.support.serving import KEY, Served

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "1+1"}]}


@pytest.fixture
async def served(models):
    """In this process, so that a test can see what is left inside. Nothing ends a completion."""
    with await asyncio.to_thread(AsyncModel, models(), engine="transformers") as model:
        model.generator.stop_ids.clear()
        app = App(lambda _: Backend(model.generator, "tiny"), KEY, max_queue=200)
        listener, url = server.listen("127.0.0.1", 0)
        async with server.serving(app, listener, grace=1):
            options = {"base_url": f"{url}/v1", "api_key": KEY, "max_retries": 0}
            async with openai.AsyncOpenAI(**options) as client:
                yield client, app, model.generator.runner


async def until(condition):
    await asyncio.to_thread(wait_until, condition, "the server", 60)


async def test_200_streams_some_cut_off_leak_no_request_and_no_memory(served):
    client, app, runner = served
    of_earlier_tests = {item for item in gc.get_objects() if type(item) is Request}

    async def stream(number):
        is_cut = number % 3 == 0
        options = {"max_tokens": 400 if is_cut else 8, "stream": True, "logprobs": True}
        async with await client.chat.completions.create(**CHAT, **options) as chunks:
            tokens = 0
            async for chunk in chunks:
                tokens += len(chunk.choices[0].logprobs.content)
                if is_cut:
                    return True
        return tokens == 8

    assert all(await asyncio.gather(*map(stream, range(200))))
    with pytest.raises(openai.APITimeoutError):  # A client that is not streaming leaves too.
        await client.chat.completions.create(**CHAT, n=100, timeout=0.2)
    await until(lambda: not (app.completions or runner._running or runner._on_step))
    assert used_kv_pages(runner.started.result()) == 0 and not runner._unanswered
    gc.collect()
    assert len({item for item in gc.get_objects() if type(item) is Request} - of_earlier_tests) <= 1


async def test_a_full_queue_gets_a_429_until_there_is_room(served):
    client, app, _ = served
    streams = [await client.chat.completions.create(**CHAT, n=100, stream=True) for _ in range(2)]
    with pytest.raises(openai.RateLimitError):
        await client.chat.completions.create(**CHAT)
    for stream in streams:
        await stream.close()
    await until(lambda: not app.completions)
    assert (await client.chat.completions.create(**CHAT, max_tokens=1)).usage.completion_tokens == 1


async def test_bad_requests_get_a_4xx_in_openais_shape(served):
    client, _, _ = served

    def post(body, path="/v1/chat/completions", key=KEY, method="POST", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)
        body = body if isinstance(body, bytes) else json.dumps(CHAT | body)
        connection.request(method, path, body, {"Authorization": f"Bearer {key}"} | headers)
        response = connection.getresponse()
        error = json.load(response)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return response.status, f"{error['code']} {error['message']}"

    def user(content):
        return {"messages": [{"role": "user", "content": content}]}

    image = {"type": "image_url", "image_url": {"url": "file:///picture.png"}}
    for arguments, options, status, words in [
        ([{}], {"key": "wrong"}, 401, "invalid_api_key"),
        ([{}], {"key": "é"}, 401, "invalid_api_key"),
        ([{}, "/v1/embeddings"], {}, 404, "no such route"),
        ([{}], {"method": "PUT"}, 405, "POST"),
        ([{"model": "other"}], {}, 404, "model_not_found"),
        ([b""], {"Content-Length": str(1 << 30)}, 413, "4 MiB"),
        ([b"{"], {}, 400, "Invalid JSON"),
        ([b"[" * 100_000], {}, 400, "Invalid JSON"),
        ([{"messages": []}], {}, 400, "messages"),
        ([user([image])], {}, 400, "takes no images"),
        ([user("1" * 600)], {}, 400, "context_length_exceeded"),
        ([user("1" * 1_000_000)], {}, 400, "1000004 characters"),
        ([{"max_tokens": 600}], {}, 400, "context_length_exceeded"),
        ([{"max_tokens": 0}], {}, 400, "max_tokens"),
        ([{"temperature": 3}], {}, 400, "temperature"),
        ([{"stop": [""]}], {}, 400, "stop"),
        ([{"n": 129}], {}, 400, "n:"),
        ([{"presence_penalty": 1}], {}, 400, "presence_penalty"),
        ([{"repetition_penalty": 2}], {}, 400, "repetition_penalty: is not supported"),
        ([{"tools": [{"type": "function"}]}], {}, 400, "does not show tools"),
        ([b'{"model": "tiny", "prompt": [64]}', "/v1/completions"], {}, 400, "tokens of this"),
        ([b'{"model": "tiny", "prompt": []}', "/v1/completions"], {}, 400, "at least one"),
    ]:
        found, message = await asyncio.to_thread(post, *arguments, **options)
        assert found == status and words in message, message


@pytest.mark.slow
def test_a_server_follows_a_live_run_takes_no_prompts_and_outlives_it(project):
    project.set({"grpo.steps": 12, "reward": "reward.py:slow", "trainer.lr": 1e-2})
    trainer = project.trainer()
    served = Served(project, "--trainer", project.address, "--name", "tiny")
    wait_until(project.serving, "the server's first version")

    def ask():
        return served.client.chat.completions.create(**CHAT, seed=1, max_tokens=20, logprobs=True)

    first = ask()
    assert (first.version, first.system_fingerprint, project.step) == (0, "version-0", 0)
    project.replica()
    wait_until(lambda: ask().version > 0, "a newer version")
    trainer.finish()
    assert {row["fleet/replicas"] for row in project.metrics()} == {1}
    last = ask()
    assert last.version == 12 and last.choices != first.choices

    shutil.rmtree(project.folder.model)  # So that the run folder stands for its checkpoint.
    flags = "--model", "run", "--prompt", "1+1", "--seed", 1, "--max-tokens", 20
    flags += "--engine", "transformers"  # As the server's, on a GPU too.
    assert project.start("generate", *flags).finish() == last.choices[0].message.content + "\n"
    served.process.terminate()
    served.process.finish()
