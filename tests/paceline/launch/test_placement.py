"""The one placement, as both launchers use it. test_slurm_scripts.py has larger jobs."""

import pytest

from paceline.config import load_config
from paceline.launch.placement import place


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
