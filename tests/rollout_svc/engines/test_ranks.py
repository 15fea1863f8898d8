"""An engine of several real processes, against Transformers."""

import pytest

from paceline.types import Version
from tests.support.rig import PROMPT, Rig, at_an_even_token

pytestmark = pytest.mark.slow

LAYOUTS = {
    "dynamic-tp2": ("qwen2", "megatron", {"tensor_parallel": 2}),
    "dynamic-pp2": ("llama", "megatron", {"pipeline_parallel": 2}),
    "dynamic-ep2": ("qwen3_moe", "megatron", {"expert_parallel": 2}),
    "static-tp2-pp2-ep2": (
        "qwen3_moe",
        "megatron",
        {"batching": "static", "tensor_parallel": 2, "pipeline_parallel": 2, "expert_parallel": 2},
    ),
    "vllm-pp2": ("llama", "vllm", {"pipeline_parallel": 2}),
}


def exercise(folder, kind, engine, rollout):
    """Whether the logprobs agree at each stage."""
    rig = Rig(folder, kind, engine, colocate="turns", **rollout)

    def agrees(seed):
        options = {"length": 4, "find_stop": at_an_even_token}
        futures = [rig.submit(PROMPT[:length], **options)[1] for length in (72, 60, 67)]
        return all(rig.agrees(rig.gaps(s, seed)) for f in futures for s in f.result(200))

    def torn():
        yield from rig.weights(1)[:5]
        raise ConnectionError("the sender died")

    rig.swap(0)
    found = {"at first": agrees(0)}
    request, running = rig.submit(length=300)
    rig.swap_in_flight(request, 1)
    running.cancel()
    found["after a refit in flight"] = agrees(1) and not agrees(0)
    with pytest.raises(ConnectionError):
        rig.runner.swap(torn(), Version("run", rig.version + 1))
    rig.swap(2)
    rig.runner.sleep()
    found["after a torn refit and a sleep"] = agrees(2)
    rig.runner.close()
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_matches_transformers_through_refits(project, models, layout):
    kind, *settings = LAYOUTS[layout]
    found = project.call(exercise, models(kind), kind, *settings)
    assert found == dict.fromkeys(found, True)
