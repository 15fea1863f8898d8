"""A teacher by URL, against vLLM's own server. Faults come from a proxy in front of it."""

import http.server
import socket
import threading
from types import SimpleNamespace

import httpx
import pytest

from paceline.config.teacher import TeacherConfig
from paceline.errors import PacelineError
from paceline.net.address import free_port
from paceline.teacher import served
from paceline.teacher.base import Targets
from paceline.teacher.served import API_KEY, ServedTeacher
from tests.paceline.teacher.test_local import PROMPT, expected
from tests.support.groups import completion
from tests.support.models import DEVICE, tiny_tokenizer
from tests.support.project import Project, wait_until

pytestmark = pytest.mark.slow

TOKENS = [30, 2, 31, 32]
TARGETS = Targets.of(completion(TOKENS), PROMPT)


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    project = Project(tmp_path_factory.mktemp("served"), models("llama"))
    port = free_port("127.0.0.1")
    flags = f"--host 127.0.0.1 --port {port} --api-key sesame --dtype float32 --enforce-eager"
    flags += " --max-model-len 128 --kv-cache-memory-bytes 16000000 --gpu-memory-utilization 0.01"
    flags += " --distributed-executor-backend uni" + " --block-size 32" * (DEVICE.type == "cpu")
    process = project.start(
        "--model",
        models("llama"),
        *flags.split(),
        module="vllm.entrypoints.openai.api_server",
        env={"VLLM_HOST_IP": "127.0.0.1"},
    )
    try:
        wait_until(lambda: is_listening(port) or process.poll(), "vLLM", 400)
        assert process.poll() is None, process.output
        yield f"http://127.0.0.1:{port}"
    finally:
        project.close()


@pytest.fixture
def proxy(server, monkeypatch):
    """Answers with the statuses in `faults`, and passes the other calls on."""
    monkeypatch.setenv(API_KEY, "sesame")
    monkeypatch.setattr(served, "_FIRST_DELAY_SECONDS", 0.01)
    faults = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            reply = httpx.request(
                self.command,
                server + self.path,
                content=body,
                headers=self.headers.items(),
                timeout=120,
            )
            self.send_response(faults.pop() if faults else reply.status_code)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        settings = TeacherConfig(url=f"http://127.0.0.1:{own.server_port}/v1/")
        yield SimpleNamespace(settings=settings, faults=faults)
        own.shutdown()


async def test_its_logprobs_are_those_of_the_eager_model_after_an_outage(proxy, models):
    teacher = ServedTeacher(proxy.settings, tiny_tokenizer(), patience=60)
    proxy.faults += [503, 429]
    (found,) = await teacher.logprobs(TARGETS, 1.0)
    assert found == pytest.approx(expected(models("llama"), PROMPT.tokens, TOKENS), abs=2e-3)
    assert not proxy.faults


@pytest.mark.parametrize(("status", "patience"), [(400, 600), (503, 0)])
async def test_a_refusal_or_a_long_outage_is_an_error(proxy, status, patience):
    teacher = ServedTeacher(proxy.settings, tiny_tokenizer(), patience)
    proxy.faults.append(status)
    with pytest.raises(PacelineError, match=f"answered {status}"):
        await teacher.logprobs(TARGETS, 1.0)


def test_another_tokenizer_is_refused(proxy):
    class Shifted:
        all_special_ids = ()

        def __len__(self):
            return 60

        def decode(self, ids):
            return tiny_tokenizer().decode([id_ + (id_ == 40) for id_ in ids])

    with pytest.raises(PacelineError, match=r"differs from the model's: token 40 is"):
        ServedTeacher(proxy.settings, Shifted(), patience=0)


def test_a_missing_key_names_its_variable(proxy, monkeypatch):
    monkeypatch.delenv(API_KEY)
    with pytest.raises(PacelineError, match=f"401.*{API_KEY}"):
        ServedTeacher(proxy.settings, tiny_tokenizer(), patience=0)
