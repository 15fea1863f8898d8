"""Plays episodes of a verifiers taskset for agent.py: `python bridge.py TASKSET [MAX_TASKS]`.

It writes a row for each task to tasks.jsonl, and listens on bridge.sock, both beside this file.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import shutil
import sys
import traceback
from pathlib import Path

import verifiers.v1 as vf

HERE = Path(__file__).parent
# By default verifiers runs its agent in a hosted sandbox. The null harness is a plain chat loop,
# which runs no code of the model's, so a local process is enough.
LOCAL_AGENT = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}


async def play(env, task, base_url):
    # Both have hosted defaults: the URL, and the variable that holds the key.
    client = vf.EvalClientConfig(base_url=base_url, api_key_var="NO_API_KEY")
    episode = await env.run_episode(task, vf.ModelContext("policy", client))
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        return {"error": "; ".join(error.message for error in errors)}
    (trace,) = episode.traces
    scores = {name: reward.score for name, reward in trace.rewards.items() if reward}
    return {"rewards": trace.metrics | scores | {"reward": trace.reward}}


async def answer(env, tasks, reader, writer):
    with contextlib.closing(writer):
        try:
            request = json.loads(await reader.readline())
            result = await play(env, tasks[request["task"]], request["base_url"])
        except Exception:
            result = {"error": traceback.format_exc()}
        writer.write(json.dumps(result).encode())


async def main(taskset, max_tasks="10000"):
    # The harness runs under uv. If verifiers finds none, it downloads and runs an installer.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("uv"):
        sys.exit("Install uv beside verifiers.")
    config = vf.resolve_env_config({"taskset": {"id": taskset}, "agent": LOCAL_AGENT})
    env = vf.load_environment(config)
    tasks = list(itertools.islice(env.taskset, int(max_tasks)))
    rows = ({"prompt": t.data.prompt_text or f"Task {n}", "task": n} for n, t in enumerate(tasks))
    (HERE / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    os.umask(0o077)  # Only this user may connect.
    handler = functools.partial(answer, env, tasks)
    async with (
        env.serving(),
        await asyncio.start_unix_server(handler, HERE / "bridge.sock") as server,
    ):
        print(f"Serving {len(tasks)} tasks", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
