"""What a refit costs: the bare transfer, then inside real runs of the headline workload."""

import statistics
import subprocess
import sys

from benchmarks import harness, workload
from paceline.models.hf import named_weights


def spread(rows, key):
    values = [row[key] for row in rows]
    return f"{key} median {statistics.median(values):.3f} s ({min(values):.3f}-{max(values):.3f})"


def main():
    parser = workload.arguments(__doc__)
    parser.add_argument("overrides", nargs="*", help="a.b=value")
    options = parser.parse_args()
    config = workload.prepare(options)
    subprocess.run([sys.executable, "-m", "benchmarks.transfer"], check=True)

    # The first steps warm up, and the last have no decoding to compete with.
    auto = harness.train(
        config, "auto", "grpo.steps=14", "refit.transport=auto", *options.overrides
    )
    collective = harness.train(config, "delta", "grpo.steps=25", *options.overrides)
    for name, rows in ("transport auto", auto[3:-3]), ("collective, with deltas", collective[3:-3]):
        print(f"{name}: {spread(rows, 'time/refit')}, {spread(rows, 'time/refit_pause')}")
    whole = sum(tensor.nbytes for _, tensor in named_weights(workload.random_model()))
    for name, rows in ("steps 1-19", collective[:19]), ("from step 20", collective[19:]):
        ratios = [whole / row["refit/bytes"] for row in rows]
        print(
            f"deltas at lr {workload.LR}, {name}: {min(ratios):.1f}x to {max(ratios):.1f}x smaller"
        )


if __name__ == "__main__":
    main()
