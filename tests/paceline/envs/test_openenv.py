"""The `openenv` agent, against servers of the real OpenEnv."""

import asyncio
import contextlib
import json
import runpy
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from paceline.envs.openenv import OpenEnv
from paceline.errors import PacelineError
from paceline.net import http
from tests.conftest import ROOT
from tests.e2e.test_agents import TEMPLATE
from tests.support.project import write_rows

pytestmark = pytest.mark.slow

ROW = {"prompt": "Play.", "seed": 0}  # The secret is 4.


@pytest.fixture(scope="module")
def game():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/guess/server.py")))


@pytest.fixture
async def serve():
    import uvicorn

    async with contextlib.AsyncExitStack() as stack:

        async def serve(app):
            listener, url = http.listen("127.0.0.1", 0)
            server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
            server.capture_signals = contextlib.nullcontext
            stack.push_async_callback(asyncio.wait, [asyncio.create_task(server.serve([listener]))])
            stack.callback(setattr, server, "should_exit", True)
            return url

        yield serve


@pytest.fixture
def play(serve):
    async def play(url, replies, row=ROW, **args):
        """Returns the rewards of a policy that gives these replies, and its last request."""
        requests = []

        async def reply(request):
            requests.append(await request.json())
            if len(requests) > len(replies):
                return JSONResponse({"error": {"code": "turn_limit"}}, 400)
            said = replies[len(requests) - 1]
            said = {"content": said} if isinstance(said, str) else {"tool_calls": said}
            return JSONResponse({"choices": [{"message": {"role": "assistant", **said}}]})

        policy = Starlette(routes=[Route("/chat/completions", reply, methods=["POST"])])
        return await OpenEnv(url=url, **args)(dict(row), await serve(policy)), requests[-1]

    return play


def told(request):
    return [message["content"] for message in request["messages"] if message["role"] != "assistant"]


async def test_text_is_the_action_and_episodes_wait_for_a_server_of_one_session(game, serve, play):
    url = await serve(game.create_fastapi_app(game.Game, game.Guess, game.Hint))
    replies = ["5", "Not 9: <answer>1</answer>", "4", "unused"]
    (won, request), (last, _), (cut, _), (other, _) = await asyncio.gather(
        play(url, replies),
        play(url, replies, reward="last"),
        play(url, replies[:2]),
        play(url, ["5"], ROW | {"reset": {"seed": 5}}),
    )
    assert told(request) == ["Play.\n\nGuess my number, from 1 to 5.", "Lower.", "Higher."]
    assert won == {"reward": 0.8, "done": True, "steps": 3} and last["reward"] == 1
    assert cut == {"reward": -0.2, "done": False, "steps": 2} and other["reward"] == 1
    with pytest.raises(PacelineError, match="a field of the action: text"):
        await play(url, replies, action="move")


async def test_an_action_of_several_fields_is_json_and_a_bad_one_costs_a_turn(game, serve, play):
    class Move(game.Guess):
        bet: int

    url = await serve(game.create_fastapi_app(game.Game, Move, game.Hint))
    rewards, request = await play(url, ["4", '{"text": "4"}', 'So {"text": "4", "bet": 1}'])
    assert '"bet"' in told(request)[0] and told(request)[1:] == ["That is no valid action."] * 2
    assert rewards == {"reward": 1, "done": True, "steps": 1}


async def test_an_environments_tools_are_offered_and_called(game, serve, play):
    from fastmcp import FastMCP
    from openenv.core.env_server import mcp_types
    from openenv.core.env_server.mcp_environment import MCPEnvironment

    class Doubler(MCPEnvironment):
        state = game.State()

        def __init__(self):
            tools = FastMCP("tools")

            @tools.tool
            def double(number: int) -> int:
                """Doubles a number."""
                return 2 * number

            super().__init__(tools)

        def reset(self, **_):
            return game.Observation()

        async def step_async(self, action, **_):
            observation = await super().step_async(action)
            return observation.model_copy(update={"reward": not getattr(observation, "error", 1)})

        def _step_impl(self, action, **_):
            raise NotImplementedError

    def call(name, arguments):
        return {"id": "1", "function": {"name": name, "arguments": json.dumps(arguments)}}

    kinds = mcp_types.CallToolAction, mcp_types.CallToolObservation
    url = await serve(game.create_fastapi_app(Doubler, *kinds))
    calls = [call("double", {"number": 21}), call("halve", {}), call("double", "?")]
    rewards, request = await play(url, [calls, "It is 42."])
    opening, doubled, unknown, malformed = told(request)
    assert request["tools"][0]["function"]["parameters"]["required"] == ["number"]
    assert (opening, doubled, malformed) == ("Play.", "42", "That is no valid action.")
    assert "halve" in unknown and rewards == {"reward": 1, "done": False, "steps": 2}


async def test_a_run_trains_on_it_by_name_and_keeps_each_conversation(game, serve, project):
    url = await serve(game.create_fastapi_app(game.Game, game.Guess, game.Hint, 64))
    (project.root / "chat.jinja").write_text(TEMPLATE)
    write_rows(project.root / "train.jsonl", [ROW] * 2)
    del project.settings["reward"]
    project.set({"model.chat_template": "chat.jinja", "grpo.steps": 1, "grpo.max_lag": 0})
    project.set({"agent": {"name": "openenv", "args": {"url": url}, "max_turns": 3, "workers": 1}})
    await asyncio.to_thread(project.train().finish)

    assert 1 <= project.metrics()[-1]["rewards/steps"] <= 3
    for rollout in project.rollouts():
        replay, contents = game.Game(), [message["content"] for message in rollout["messages"]]
        replay.reset(seed=0)
        hints = [replay.step(game.Guess(text=text)) for text in contents[1::2]]
        assert contents[2::2] == [hint.text for hint in hints[:-1]]
        assert "\n".join(contents[1::2]) == rollout["completion"]
        assert rollout["reward"] == pytest.approx(sum(hint.reward for hint in hints))
