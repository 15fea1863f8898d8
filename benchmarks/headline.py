"""Completion tokens trained a second: Paceline beside TRL's GRPOTrainer, on one GPU."""

import json
import math
import subprocess
import sys

from benchmarks import harness, workload

CONTEXT = 350  # What a token attends to, on average: a prompt, and a completion's mean length.


def paceline(config, options, lag):
    # Sampling runs ahead while the first step compiles, and admits nothing during the last steps.
    # Either would flatter an asynchronous system, so the steps measured lie between the two.
    warm_up, cool_down = lag + 1, math.ceil(lag / 2)
    settings = f"grpo.steps={warm_up + options.steps + cool_down}", f"grpo.max_lag={lag}"
    rows = harness.train(config, f"lag-{lag}", *settings, *options.overrides)
    rows = rows[warm_up : warm_up + options.steps]
    deltas = [row["refit/bytes"] for row in rows if row["refit/bytes"]]
    return {
        "steps": [(row["tokens/completion"], row["time/step"]) for row in rows],
        "prompt tokens": sum(row["tokens/prompt"] for row in rows),
        "seconds waiting for rollouts": sum(row["time/exposed_generation"] for row in rows),
        "largest lag": max(row["lag/max"] for row in rows),
        "mean lag": sum(row["lag/mean"] for row in rows) / len(rows),
        "weights over the last delta": workload.weight_bytes() / deltas[-1],
    }


def trl(config, options):
    command = [sys.executable, "-m", "benchmarks.trl_peer", config.parent]
    subprocess.run([*command, str(options.steps), str(options.trl_micro_batch)], check=True)
    return {"steps": json.loads((config.parent / "trl.json").read_text())}


def rate(steps):
    return sum(tokens for tokens, _ in steps) / sum(seconds for _, seconds in steps)


def measure(name, ceilings, system, *arguments):
    """Prints what it finds. Returns the tokens a second."""
    with harness.peak_gpu_gib(result := {}):
        result |= system(*arguments)
    steps = result.pop("steps")
    tokens, seconds = map(sum, zip(*steps, strict=True))
    # One forward pass to sample, and three to train.
    floor = ceilings.floor(
        4 * workload.operations(tokens + result.get("prompt tokens", 0), CONTEXT)
    )
    tens = [rate(steps[start : start + 10]) for start in range(0, len(steps), 10)]
    print(
        f"{name}: {tokens:,} tokens in {seconds:.1f} s, {rate(steps):,.0f} a second, "
        f"{min(tens):,.0f}-{max(tens):,.0f} by ten steps, {seconds / floor:.1f} times the floor",
        {name: round(value, 2) for name, value in result.items()},
    )
    return rate(steps)


def main():
    parser = workload.arguments(__doc__)
    parser.add_argument("--steps", type=int, default=30, help="measured, after warm-up")
    parser.add_argument("--lag", type=int, action="append", help="Paceline's; by default 4 and 0")
    parser.add_argument("--trl-micro-batch", type=int, default=4, help="8 needs over 80 GB")
    parser.add_argument("--only", choices=["paceline", "trl"])
    parser.add_argument("overrides", nargs="*", help="a.b=value, for Paceline")
    options = parser.parse_args()
    config, ceilings = workload.prepare(options), harness.Ceilings()
    print(f"{harness.hardware()} does {ceilings}")
    ours = {
        lag: measure(f"Paceline at max_lag {lag}", ceilings, paceline, config, options, lag)
        for lag in ([] if options.only == "trl" else options.lag or [4, 0])
    }
    if options.only != "paceline":
        theirs = measure("TRL", ceilings, trl, config, options)
        for lag, own in ours.items():
            print(f"At max_lag {lag}, Paceline is {own / theirs:.2f}x TRL")


if __name__ == "__main__":
    main()
