"""A real model that thinks, says "Sure." and calls two tools, and the official client for it."""

import pytest

from paceline.net import http
from rollout_svc.envs.episodes import EpisodeBackend, EpisodeServer
from rollout_svc.inference import AsyncModel, Sampling
from rollout_svc.openai.app import App
from rollout_svc.openai.backend import Backend
from tests.support.scripted import save_scripted_model
from tests.support.serving import client_of
from tests.support.templates import TEMPLATES

TEMPLATE = (
    "{{ reasoning_effort }}"
    + TEMPLATES["xml"]
    + "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}"
)
# Its spacing is not the template's.
THINKING = ["<think>", "Hm.", "</think>"]
CALL = ["<tool_call>", "<function=look_up></function>", "</tool_call>"]
SECOND_CALL = "<tool_call><function=look></function></tool_call>"
ARGUMENTS = "<parameter=times>3</parameter></function>"


@pytest.fixture(scope="package")
def loaded(tmp_path_factory):
    folder, pieces = tmp_path_factory.mktemp("scripted"), [*THINKING, "Sure.", *CALL, SECOND_CALL]
    follows = {"\u010a": ARGUMENTS, ARGUMENTS: CALL[-1]}  # The first is a line's end.
    save_scripted_model(folder, pieces, TEMPLATE, ["<tool_call>", "</tool_call>"], follows)
    with AsyncModel(folder, engine="transformers") as model:
        yield model


@pytest.fixture
def model(loaded):
    loaded.tokenizer.chat_template = TEMPLATE
    return loaded


@pytest.fixture
async def client(model):
    listener, url = http.listen("127.0.0.1", 0)
    app = App(lambda _: Backend(model.generator, "m"), None, 4)
    async with http.serving(app, listener, 1), client_of(f"{url}/v1") as client:
        yield client


@pytest.fixture
async def agent(model):
    """An episode, and a client for it."""
    episode, server = EpisodeBackend(model.generator, Sampling(16), 0, 4), EpisodeServer()
    async with server.serving([episode]), client_of(episode.url) as client:
        yield episode, client
    await server.close()
