"""Time to the first step, and memory, as the data file grows. Needs no GPU."""

import argparse
import contextlib
import csv
import json
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet

from benchmarks import fleet, harness
from paceline.processes import kill_tree, tied_to_this_process


def rows(count):
    """About 550 bytes each, as in GSM8K."""
    for n in range(count):
        yield {"question": f"Problem {n}: " + "a b c " * 38, "answer": "so, " * 72 + f"#### {n}"}


def write(path, count):
    if path.suffix == ".parquet":  # Nested, as in verl's data.
        nested = [
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "reward_model": {"style": "rule", "ground_truth": row["answer"]},
            }
            for row in rows(count)
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(nested), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows(count))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def first_step(config, data):
    """Seconds, and the peak of the memory of all the run's processes together in MiB."""
    folder, peak, began = harness.fresh_folder(config, "run"), 0, time.monotonic()
    overrides = f"data.train={data}", f"run.dir={folder.root}", "model.chat_template=chat.jinja"
    command = [*harness.PACELINE, "train", config, *overrides]
    run = psutil.Popen(
        command, stdout=subprocess.DEVNULL, cwd=config.parent, **tied_to_this_process()
    )
    try:
        while not folder.read_metrics():
            assert run.poll() is None and time.monotonic() - began < 600
            with contextlib.suppress(psutil.NoSuchProcess):
                everyone = run, *run.children(recursive=True)
                peak = max(peak, sum(process.memory_info().rss for process in everyone))
            time.sleep(0.1)
        return time.monotonic() - began, peak / 2**20
    finally:
        kill_tree(run.pid)
        run.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["jsonl", "csv", "parquet"])
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 100_000, 1_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        config = fleet.prepare(Path(work))
        Path(work, "chat.jinja").write_text("{{ messages[0].content }}")
        for suffix in options.formats:
            for count in options.rows:
                write(data := Path(work, f"rows.{suffix}"), count)
                seconds, mib = first_step(config, data)
                print(f"{suffix:<8}{count:>10,} rows: {seconds:5.1f} s, {mib:5.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
