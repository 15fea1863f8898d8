"""The one placement, as both launchers use it. test_slurm_scripts.py has larger jobs."""

from collections import Counter

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from paceline.config import Config, load_config
from paceline.errors import PacelineError
from paceline.launch.placement import most_ranks_on_a_node, place
from paceline.launch.resources import shares_gpu


@pytest.mark.parametrize(
    ("gpus", "options", "expected"),
    [
        (2, {}, [("trainer", [0], [0]), ("replica", [0], [1]), ("replica", [1], [0])]),
        (2, {"trains": False}, [("replica", [0], [0]), ("replica", [0], [1])]),
        (2, {"one_node": True}, [("trainer", [0], [0]), *[("replica", [0], [1])] * 2]),
        (0, {"one_node": True}, [("trainer", [0], []), *[("replica", [0], [])] * 2]),
        (1, {"one_node": True, "trains": False}, [("replica", [0], [0])] * 2),
    ],
)
def test_a_job_takes_more_nodes_where_one_machine_shares_gpus(project, gpus, options, expected):
    processes = place(load_config(project.path, ["rollout.replicas=2"]), gpus, **options)
    assert [(p.role, list(p.nodes), list(p.gpus)) for p in processes] == expected


@st.composite
def configs(draw, most_nodes):
    tensor = draw(st.sampled_from([1, 2, 4, 8, 16]))
    rollout = {
        "replicas": draw(st.integers(1, 20)),
        "tensor_parallel": tensor,
        "nodes": min(tensor, most_nodes, draw(st.sampled_from([1, 1, 2, 4]))),
        "colocate": draw(st.sampled_from(["auto", "side_by_side", "turns"])),
    }
    inputs = {"model": {"name": "m"}, "data": {"train": "unused"}, "reward": "math"}
    return Config(**inputs, trainer={"ranks": draw(st.integers(1, 48))}, rollout=rollout)


def cards(process):
    return [(node, gpu) for node in process.nodes for gpu in process.gpus]


def check_sharing(config, trainer, replicas):
    """A replica leaves room exactly when another process is on one of its GPUs at the same time."""
    turns = config.rollout.time_shared
    users = Counter(
        card for p in (replicas if turns else [trainer, *replicas]) for card in cards(p)
    )
    for replica in replicas:
        is_shared = max(users[card] for card in cards(replica)) > 1
        assert shares_gpu(replica, [trainer, *replicas], turns) == is_shared


@given(configs(most_nodes=4), st.integers(1, 16))
def test_in_a_job_each_rank_has_a_gpu_and_only_colocation_shares_one(config, gpus_per_node):
    rollout = config.rollout
    if rollout.ranks // rollout.nodes > gpus_per_node:
        with pytest.raises(PacelineError, match="spread it over more nodes"):
            place(config, gpus_per_node)
        assume(False)
    trainer, *replicas = processes = place(config, gpus_per_node)
    sizes = [len(set(cards(process))) for process in processes]
    assert sizes == [config.trainer.ranks, *[rollout.ranks] * rollout.replicas]
    everyone = [card for process in processes for card in cards(process)]
    apart = everyone if rollout.colocate == "auto" else everyone[config.trainer.ranks :]
    assert len(set(apart)) == len(apart)
    assert all(gpu < gpus_per_node for _, gpu in everyone)
    ranks = Counter(node for node, _ in everyone)
    assert sorted(ranks) == list(range(len(ranks)))  # No node is idle.
    assert most_ranks_on_a_node(processes) == max(ranks.values())
    check_sharing(config, trainer, replicas)


@given(configs(most_nodes=1), st.integers(1, 64))
def test_one_machine_spreads_the_replicas_evenly(config, gpus):
    trainer, *replicas = place(config, gpus, one_node=True)
    assert list(trainer.gpus) == list(range(min(gpus, config.trainer.ranks)))
    assert {len(set(replica.gpus)) for replica in replicas} == {min(gpus, config.rollout.ranks)}
    has_room = gpus - config.trainer.ranks >= config.rollout.ranks
    first = config.trainer.ranks if has_room and config.rollout.colocate == "auto" else 0
    users = Counter(gpu for replica in replicas for gpu in replica.gpus)
    counts = [users.pop(gpu, 0) for gpu in range(first, gpus)]
    assert not users and max(counts) - min(counts) <= 1
    assert counts[0] == max(counts)  # The estimate of memory looks at that GPU alone.
    check_sharing(config, trainer, replicas)
