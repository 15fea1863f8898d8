"""What a refit costs: the bare transfer, then inside real runs of the headline workload."""

import subprocess
import sys

from benchmarks import harness, workload


def spread(rows, key):
    return f"{key} {harness.spread([row[key] for row in rows], '.3f')} s"


def transfer(config):
    subprocess.run([sys.executable, "-m", "benchmarks.transfer"], check=True)


def shared_gpu(config):
    rows = harness.train(config, "ipc", "grpo.steps=10", "refit.transport=auto")
    rows = rows[1:-2]  # The first step warms up, and the last have little decoding to compete with.
    print(f"a shared GPU: {spread(rows, 'time/refit')}, {spread(rows, 'time/refit_pause')}")


def deltas(config):
    """Completions are cut short to save time. The headline reports deltas at full length."""
    length = workload.MEAN_LENGTH // 8
    rows = harness.train(config, "delta", "grpo.steps=25", f"sampling.max_new_tokens={length}")
    for name, part in ("steps 1-19", rows[:19]), ("from step 20", rows[19:]):
        sizes = [row["refit/bytes"] for row in part if row["refit/bytes"]]
        least, most = workload.weight_bytes() / max(sizes), workload.weight_bytes() / min(sizes)
        print(f"deltas, {name}: {least:.1f}x to {most:.1f}x smaller, {spread(part, 'time/refit')}")


def main():
    parts = {part.__name__: part for part in (transfer, shared_gpu, deltas)}
    parser = workload.arguments(__doc__)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    config = workload.prepare(options)
    for name in [options.only] if options.only else parts:
        parts[name](config)


if __name__ == "__main__":
    main()
