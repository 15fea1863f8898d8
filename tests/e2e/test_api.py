"""Real runs, guarded and operated from outside. The tests of one run share it, in their order."""

import asyncio
import dataclasses
import http.client
import itertools
import json
import re
import ssl
from collections import Counter

import grpc
import psutil
import pytest
from grpc import StatusCode
from prometheus_client.parser import text_string_to_metric_families

from paceline import AsyncClient, CallError, Client
from paceline.errors import STOPPED
from paceline.net.auth import Credentials
from paceline.net.channels import connect_blocking
from paceline.run_folder import read_jsonl
from tests.support.guards import every_rpc, first_answer, make_certificates, tls_of
from tests.support.project import Project, wait_until

TOKEN = "a-token-that-must-not-leak"
GUARDED = {"PACELINE_TOKEN": TOKEN}
ANY_PORT = "127.0.0.1:0"
REWARD = """
import os, time

def parity(completion_ids, answer, **columns):
    print("the reward sees", os.environ.get("PACELINE_TOKEN"), flush=True)
    time.sleep(0.05)
    return [0.35 + ids[0] % 2 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    run = Project(tmp_path_factory.mktemp("api"), models())
    (run.root / "reward.py").write_text(REWARD)
    run.set({"grpo.steps": 100_000, "trainer.prometheus": ANY_PORT, "run.checkpoint_every": 0})
    try:
        run.trainer(env=GUARDED)
        run.replica("--name", "only", "--prometheus", ANY_PORT, env=GUARDED)
        run.wait_for_steps(2)
        yield run
    finally:
        run.close()


@pytest.fixture
def client(run):
    with Client(run.address, token=TOKEN, timeout=120) as client:
        yield client


def standstill(run, client):
    """Pauses the run. Returns its step once that is logged and refitted, and nothing is sampled."""
    step = client.pause()

    def is_still():
        (replica,) = client.status().replicas
        return run.step == replica.version == step and not replica.groups

    wait_until(is_still, "a standstill")
    return step


def refusal(call, *arguments, **options):
    with pytest.raises(CallError) as error:
        call(*arguments, **options)
    return error.value.code, str(error.value)


def rows_of(count):
    return [{"question": f"{n}+7", "solution": n + 7} for n in range(count)]


def scrape(log, headers=(), context=None):
    """The status, and each sample by its name and its labels' values."""
    address = re.search(r"metrics are at https?://(\S+)/metrics", log)[1]
    kind = http.client.HTTPSConnection if context else http.client.HTTPConnection
    connection = kind(address, timeout=30, **({"context": context} if context else {}))
    connection.request("GET", "/metrics", headers=dict(headers))
    response = connection.getresponse()
    families = text_string_to_metric_families(response.read().decode() * (response.status == 200))
    connection.close()
    samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    return response.status, samples


def test_with_a_token_each_rpc_but_health_refuses_a_caller_without_it(run, client):
    seen = set()
    for address in run.address, client.status().replicas[0].address:
        seen |= set(rpcs := every_rpc(address, Credentials(TOKEN)))
        for token, rpc in itertools.product(["", "wrong", TOKEN[:-1]], rpcs):
            with connect_blocking(address, Credentials(token)) as channel:
                is_refused = first_answer(channel, rpc) == StatusCode.UNAUTHENTICATED
                assert is_refused != rpc.startswith("/grpc.health.v1.Health/"), rpc
    names = {rpc.rpartition("/")[2] for rpc in seen}
    assert names >= {"Join", "Stop", "Generate", "Sleep", "Refit", "ServerReflectionInfo", "Check"}


def test_a_pause_holds_the_step_and_a_checkpoint_writes_it(run, client):
    step = standstill(run, client)
    assert client.checkpoint() == client.checkpoint() == step
    assert (run.folder.checkpoints / f"step_{step}/checkpoint.json").exists()
    status = client.status()
    assert (status.state, status.step, status.replicas[0].version) == ("paused", step, step)
    assert status.metrics["reward/mean"] == run.metrics()[-1]["reward/mean"]
    client.resume()
    streamed = list(itertools.islice(client.metrics(from_step=2), step + 1))
    assert streamed == run.metrics()[1 : step + 2]


def test_generate_is_the_same_from_the_trainer_and_from_a_replica(run, client):
    step = standstill(run, client)
    first = client.generate("1+2", temperature=0)
    assert first.version == first.last_version == step and 0 < first.completion_tokens <= 10
    with Client(client.status().replicas[0].address, token=TOKEN) as direct:
        assert direct.generate([{"role": "user", "content": "1+2"}], temperature=0) == first
    raw = client.generate("1+2", raw=True, max_tokens=1)
    assert (raw.prompt_tokens, raw.completion_tokens) == (first.prompt_tokens - 1, 1)
    texts = [client.generate("1+2", seed=seed).text for seed in (1, 1, 2, 3)]
    assert texts[0] == texts[1] and len(set(texts)) > 1
    client.resume()


def test_each_bad_request_gets_its_status_and_changes_nothing(run, client):
    for prompt, options in [
        ("", {}),
        ("1" * 600, {}),
        ("1" * 1_000_000, {}),
        ([{"content": "1"}], {}),
        ("1", {"max_tokens": 0}),
        ("1", {"max_tokens": -1}),
        ("1", {"temperature": float("nan")}),
    ]:
        assert refusal(client.generate, prompt, **options)[0] == StatusCode.INVALID_ARGUMENT
    for bad, cause in [
        ({"answer": 1}, "expected a column named prompt"),
        ({"prompt": "1"}, "the reward needs it"),
        ({"prompt": "1" * 600, "answer": 1}, "model.max_length"),
        ({"prompt": "\ud800", "answer": 1}, "half of a character"),
        ({"prompt": "1", "answer": {1}}, "not JSON serializable"),
        ("1+1", "expected an object"),
    ]:
        code, message = refusal(client.submit, [*rows_of(1), bad])
        assert code == StatusCode.INVALID_ARGUMENT and "row 1: " in message and cause in message
    assert refusal(client.submit, rows_of(10_001))[0] == StatusCode.INVALID_ARGUMENT
    assert refusal(client.drain, "nobody")[0] == StatusCode.NOT_FOUND
    assert not run.folder.submitted.exists()


async def test_the_async_client_does_the_same(run):
    async with AsyncClient(run.address, token=TOKEN) as client:
        step = await client.pause()
        assert await client.checkpoint() == (await client.status()).step == step
        assert await client.submit(rows_of(2)) == [12, 13]
        assert (await client.status()).waiting_prompts == 2
        answers = await asyncio.gather(*(client.generate(f"{n}+1") for n in range(8)))
        assert all(answer.completion_tokens for answer in answers)
        with pytest.raises(CallError, match="NOT_FOUND"):
            await client.drain("nobody")
        await client.resume()
        assert (await anext(client.metrics(step + 5)))["step"] == step + 5
    so_far = read_jsonl(run.folder.rollouts)  # The run is still writing it.
    assert Counter(r["prompt_id"] for r in so_far if r["prompt_id"] > 11) == {12: 4, 13: 4}


def test_prometheus_needs_the_token_and_agrees_with_the_run(run, client):
    step, logs = standstill(run, client), [process.output for process in run.processes[:2]]
    assert [scrape(log) for log in logs] == [(401, {})] * 2
    trainer, replica = (scrape(log, {"Authorization": f"Bearer {TOKEN}"})[1] for log in logs)
    tokens = sum(row["tokens/completion"] for row in run.metrics())
    assert trainer["paceline_trainer_step",] == replica["paceline_rollout_version",] == step
    assert trainer["paceline_trainer_paused",] == trainer["paceline_trainer_replicas",] == 1
    assert trainer["paceline_trainer_metric", "loss"] == run.metrics()[-1]["loss"]
    assert trainer["paceline_trainer_tokens_total",] == tokens
    assert replica["paceline_rollout_tokens_total",] >= tokens
    client.resume()


def test_status_shows_the_run_and_its_fleet_and_probes_health(run, client):
    def status(*arguments, exits=0, env=GUARDED):
        return run.start("status", *arguments, env=env).finish(exits)

    replica = client.status().replicas[0]
    assert re.search(rf"state +running\n.*\nonly +{replica.address} +serving", status("run"), re.S)
    assert json.loads(status(run.address, "--json"))["replicas"][0]["name"] == "only"
    assert "the token is missing" in status("run", exits=1, env={})
    assert "neither a run folder" in status("nowhere", exits=1)
    for address in run.address, replica.address:
        assert status("--health", address, env={}) == "SERVING\n"


@pytest.mark.slow
def test_submitted_prompts_are_each_trained_once_though_the_trainer_is_killed(run, client):
    client.pause()
    ids = client.submit(rows_of(5))
    client.resume()
    wait_until(lambda: client.status().waiting_prompts < 5, "some to be sent out")
    client.pause()
    step = client.checkpoint()
    ids += client.submit(rows_of(3))
    client.resume()
    run.wait_for_steps(3)
    replica = client.status().replicas[0].address
    waits = run.processes[1].output.count("Waiting for the trainer")
    run.processes[0].kill()
    run.processes[0].wait()
    assert json.loads(run.start("status", "run", "--json").finish())["state"] == "not running"
    run.processes[1].wait_for("Waiting for the trainer", 1 + waits)
    assert run.start("status", "--health", replica).finish(1) == "NOT_SERVING\n"

    run.set({"run.resume": True})
    run.trainer(env=GUARDED).wait_for(f"Step {step + 10}:")
    standstill(run, client)
    trained = Counter((r["epoch"], r["prompt_id"]) for r in run.rollouts())
    assert set(trained.values()) == {4}
    assert {(0, id) for id in ids} <= trained.keys()
    client.submit(rows_of(5000))
    assert refusal(client.submit, rows_of(5001))[0] == StatusCode.RESOURCE_EXHAUSTED


def test_the_token_is_in_no_file_no_log_and_no_command_line(run):
    assert "the reward sees" in run.processes[1].output
    written = [path for path in run.root.rglob("*") if path.is_file()]
    assert not [path for path in written if TOKEN.encode() in path.read_bytes()]
    replica = psutil.Process(run.processes[1].pid)
    assert not any(TOKEN in " ".join(p.cmdline()) for p in [replica, *replica.children(True)])


def test_a_drained_replica_exits_and_a_stop_checkpoints_and_ends_the_stream(run, client):
    trainer = next(p for p in run.processes if "trainer" in p.log.name and p.poll() is None)
    rows = client.metrics()
    assert next(rows)["step"] == 1
    client.drain("only")
    run.processes[1].finish()
    assert refusal(client.generate, "1")[0] == StatusCode.UNAVAILABLE
    assert "Retrying" not in trainer.output
    client.pause()
    step = client.stop()
    trainer.finish(STOPPED)
    assert [row["step"] for row in rows] == list(range(2, step + 1))
    ended = json.loads(run.start("status", "run", "--json").finish())
    assert (ended["step"], ended["checkpoint"]) == (step, f"run/checkpoints/step_{step}")


@pytest.mark.slow
def test_with_mtls_train_runs_and_each_rpc_refuses_a_caller_without_it(project, monkeypatch):
    env = make_certificates(project.root / "ours")
    ours, theirs = tls_of(env).tls, tls_of(make_certificates(project.root / "theirs")).tls
    project.set({"grpo.steps": 2000, "trainer.prometheus": ANY_PORT})
    launcher = project.train(env=env)
    launcher.wait_for("2/2000")  # It shows steps only once its own calls are answered.
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    client = Client(project.address)
    client.pause()
    code, message = refusal(client.submit, rows_of(4000))
    assert code == StatusCode.FAILED_PRECONDITION and "have room for" in message

    stranger = Credentials(tls=dataclasses.replace(theirs, ca=ours.ca))
    anonymous = grpc.ssl_channel_credentials(ours.ca.read_bytes())
    for address in project.address, client.status().replicas[0].address:
        rpcs = every_rpc(address, tls_of(env))
        assert len(rpcs) >= 7
        for channel in (
            connect_blocking(address, Credentials()),
            connect_blocking(address, stranger),
            grpc.secure_channel(address, anonymous, [("grpc.ssl_target_name_override", ours.name)]),
        ):
            with channel:
                assert {first_answer(channel, rpc) for rpc in rpcs} == {StatusCode.UNAVAILABLE}

    log, context = (
        project.folder.log("trainer").read_text(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    context.load_verify_locations(ours.ca)
    context.check_hostname = False
    with pytest.raises(OSError):
        scrape(log, context=context)
    context.load_cert_chain(ours.certificate, ours.key)
    assert scrape(log, context=context)[0] == 200
    assert client.generate("1+2").completion_tokens and client.stop() >= 2
    launcher.finish(STOPPED)
