import contextlib
import signal
import subprocess
import sys

import httpx
import pytest

from paceline.errors import PacelineError
from paceline.net import http
from paceline.view import index
from paceline.view.app import App
from paceline.view.run import open_runs
from tests.paceline.net.test_same_user import call, needs_root
from tests.paceline.view.runs import write_steps
from tests.support.project import wait_until
from trainer_svc.metrics.jsonl import truncate_records


@contextlib.asynccontextmanager
async def viewing(*roots, key=""):
    listener, url = http.listen("127.0.0.1", 0)
    async with (
        http.serving(App(open_runs(list(roots)), key), listener, grace=1),
        httpx.AsyncClient(base_url=url, trust_env=False, verify=False) as client,
    ):
        yield client


@pytest.fixture
def run(tmp_path):
    return write_steps(tmp_path / "run", [1, 2]).root


async def test_a_wrong_request_is_refused_with_its_cause_and_every_answer_has_the_policy(run):
    cases = [
        ("GET", "/", {}, 200, "<title>"),
        ("GET", "/charts.css", {}, 200, "--blue"),
        ("GET", "/", {"host": "site.example"}, 403, "Host"),
        ("GET", "/api/runs", {"origin": "https://site.example"}, 403, "Origin"),
        ("POST", "/api/runs", {}, 405, "GET"),
        ("GET", "/%2e%2e/app.py", {}, 404, "no such page"),
        ("GET", "/api/groups?run=../run", {}, 400, "no run is named"),
        ("GET", "/api/groups?run=run&order=step", {}, 400, "order"),
        ("GET", "/api/groups?run=run&low=nan", {}, 400, "low"),
        ("GET", "/api/groups?run=run&first=" + "9" * 30, {}, 400, "first"),
        ("GET", "/api/groups?run=run&search=" + "x" * 1001, {}, 400, "1000"),
        ("GET", "/api/groups?run=run&other=1", {}, 400, "other"),
        ("GET", "/api/group?run=run", {}, 400, "step"),
    ]
    async with viewing(run) as client:
        for method, path, headers, status, text in cases:
            response = await client.request(method, path, headers=headers)
            assert (path, response.status_code, text in response.text) == (path, status, True)
            assert response.headers["content-security-policy"].startswith("default-src 'none'")


async def test_a_key_is_a_password_or_a_bearer_token(run):
    async with viewing(run, key="a:é") as client:
        assert (await client.get("/")).headers["www-authenticate"].startswith("Basic")
        for options, status in [
            ({"auth": ("anyone", "a:é")}, 200),
            ({"headers": {"authorization": "Bearer a:é".encode()}}, 200),
            ({"auth": ("a:é", "")}, 401),
            ({"headers": {"authorization": "Basic x"}}, 401),
            ({}, 401),
        ]:
            assert (await client.get("/api/runs", **options)).status_code == status


@needs_root
async def test_another_user_is_refused(run):
    async with viewing(run) as client:
        assert await call("http", "127.0.0.1", client.base_url.port, "/api/runs") == ["403"]


async def test_curves_compare_runs_and_follow_a_resume(tmp_path):
    ours, other = write_steps(tmp_path / "a/run", [1, 2, 3]), write_steps(tmp_path / "b/run", [1])

    async def steps(**parameters):
        charts = (await client.get("/api/curves", params=parameters)).json()["charts"]
        return {(m, run): [p[2] for p in line] for m, one in charts for run, line in one["lines"]}

    async with viewing(ours.root, other.root) as client:
        assert await steps(metrics="try grad") == {
            ("Try", "a/run"): [1, 2, 3],
            ("Try", "b/run"): [1],
        }
        truncate_records(ours, 1)
        write_steps(ours.root, [2, 3, 4], "Trying")
        with ours.metrics.open("a") as file:
            file.write('[]\n{"step": 5, "Try": NaN}\n{"step": 6, "Try": 1')
        found = await steps(metrics="try", runs="a/run")
        assert found == {("Try", "a/run"): [1], ("Trying", "a/run"): [2, 3, 4]}


def test_one_question_sets_the_whole_index_going(run, monkeypatch):
    monkeypatch.setattr(index, "BLOCK_BYTES", 500)
    (opened,) = open_runs([run, run / "../run"])
    asked = opened.ask(lambda own, _: own.refresh() or own, None)
    wait_until(lambda: asked.progress == 1, "the index", 30)


async def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "config.yaml").write_text("[")
    (tmp_path / "rollouts.jsonl").mkdir()
    async with viewing(tmp_path) as client:
        assert (await client.get("/api/runs")).json()[0]["step"] == 0
        response = await client.get("/api/groups", params={"run": tmp_path.name})
    assert response.status_code == 500 and "rollouts.jsonl" in response.text


@pytest.mark.parametrize(("name", "cause"), [(".", "no config"), ("gone", "no folder")])
def test_a_folder_that_is_no_run_is_named(tmp_path, name, cause):
    with pytest.raises(PacelineError, match=f"holds no run: .*{cause}"):
        open_runs([tmp_path / name])


def test_the_command_loads_no_torch_writes_nothing_and_ends_on_an_interrupt(run, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}

    before, imports = files(), tmp_path / "imports"
    command = [sys.executable, "-X", "importtime", "-m", "paceline", "view", run, "--port", "0"]
    with (
        imports.open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as view,
    ):
        try:
            url = view.stdout.readline().split()[-1]
            assert httpx.get(f"{url}/api/groups?run=run", trust_env=False).json()["total"] == 8
        finally:
            view.send_signal(signal.SIGINT)
        assert view.wait(30) == 0
    assert " torch" not in imports.read_text() and files() == before
