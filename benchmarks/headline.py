"""Completion tokens trained a second: Paceline beside TRL's GRPOTrainer, on one GPU."""

import json
import subprocess
import sys

from benchmarks import harness, workload

# Sampling runs ahead while the first step compiles, and admits nothing during the last steps.
# Either would flatter an asynchronous system, so the steps measured lie between the two.
WARM_UP, COOL_DOWN = 5, 2


def paceline(config, options):
    steps = WARM_UP + options.steps + COOL_DOWN
    rows = harness.train(config, "headline", f"grpo.steps={steps}", *options.overrides)
    rows = rows[WARM_UP:-COOL_DOWN]
    deltas = [row["refit/bytes"] for row in rows if row["refit/bytes"]]
    return {
        "tokens": sum(row["tokens/completion"] for row in rows),
        "seconds": sum(row["time/step"] for row in rows),
        "seconds waiting for rollouts": sum(row["time/exposed_generation"] for row in rows),
        "largest lag": max(row["lag/max"] for row in rows),
        "mean lag": sum(row["lag/mean"] for row in rows) / len(rows),
        "weights over the last delta": workload.weight_bytes() / deltas[-1],
    }


def trl(config, options):
    command = [sys.executable, "-m", "benchmarks.trl_peer", config.parent]
    subprocess.run([*command, str(options.steps), str(options.trl_micro_batch)], check=True)
    return json.loads((config.parent / "trl.json").read_text())


def main():
    parser = workload.arguments(__doc__)
    parser.add_argument("--steps", type=int, default=30, help="measured, after warm-up")
    parser.add_argument("--trl-micro-batch", type=int, default=4, help="8 needs over 80 GB")
    parser.add_argument("--only", choices=["paceline", "trl"])
    parser.add_argument("overrides", nargs="*", help="a.b=value, for Paceline")
    options = parser.parse_args()
    config, results = workload.prepare(options), {}
    for system in paceline, trl:
        if options.only in (None, system.__name__):
            result = results[system.__name__] = {}
            with harness.peak_gpu_gib(result):
                result |= system(config, options)
            result["tokens/s"] = result["tokens"] / result["seconds"]
            print(system.__name__, {name: round(value, 2) for name, value in result.items()})
    if not options.only:
        ratio = results["paceline"]["tokens/s"] / results["trl"]["tokens/s"]
        print(f"Paceline is {ratio:.2f}x TRL over {options.steps} steps on {harness.hardware()}")


if __name__ == "__main__":
    main()
