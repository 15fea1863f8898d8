"""`paceline view` on a million rollouts, beside plain scans of the same file. Needs no GPU."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from paceline.run_folder import RunFolder

GROUP_SIZE, PROMPTS_PER_STEP, PROMPTS = 8, 64, 7473
RARE = "Eureka"


def write(folder, count, tokens):
    """Rollouts in the trainer's format, with a word for each token. One has the rare word."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(1, 6))) for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=tokens)) for _ in range(1009)]
    arrays = {
        "prompt_tokens": [rng.randrange(150_000) for _ in range(80)],
        "tokens": [rng.randrange(150_000) for _ in range(tokens)],
        "logprobs": [-rng.random() for _ in range(tokens)],
        "versions": [1000] * tokens,
    }
    middle = json.dumps(arrays)[1:-1]
    with folder.rollouts.open("w") as file:
        for n in range(count):
            group, reward = n // GROUP_SIZE, float(rng.random() < 0.3 + 0.5 * n / count)
            step, (epoch, prompt) = group // PROMPTS_PER_STEP + 1, divmod(group, PROMPTS)
            head = {"step": step, "environment": "sums", "prompt_id": prompt, "epoch": epoch}
            head |= {"prompt": texts[prompt % len(texts)][:300], "answer": str(prompt)}
            tail = {"completion": texts[n % len(texts)] + RARE * (n == count // 3)}
            tail |= {"reward": reward, "rewards": {"math": reward}, "advantage": reward - 0.5}
            file.write(f"{json.dumps(head)[:-1]}, {middle}, {json.dumps(tail)[1:]}\n")
    with folder.metrics.open("w") as file:
        for n in range(1, step + 1):
            row = {"step": n, **{f"metric/{key}": rng.random() for key in range(40)}}
            file.write(json.dumps(row) + "\n")
    return step


def show(what, work, turns=1):
    seconds = []
    for _ in range(turns):
        began, result = time.perf_counter(), work()
        seconds.append(time.perf_counter() - began)
    print(f"{what:<44}{statistics.median(seconds):9.3f} s", flush=True)
    return result


def browse(folder, steps, view):
    url = show("view: start", lambda: view.stdout.readline().split()[-1])
    client = httpx.Client(base_url=url, params={"run": folder.root.name}, trust_env=False)

    def get(route="groups", **query):
        return client.get(f"/api/{route}", params=query, timeout=60).raise_for_status().json()

    def finish():
        while get()["progress"] < 1:
            time.sleep(1)

    assert show("view: first page", get)["groups"][0]["step"] == steps
    assert show("view: a middle step, while indexing", lambda: get(last=steps // 2))["groups"]
    assert show("view: every curve, while indexing", lambda: get("curves"))["charts"]
    show("view: the rest of the index", finish)
    group = {"step": 1, "environment": "sums", "prompt_id": 0, "epoch": 0}
    for what, query in {
        "a page": {},
        "one group": {"route": "group", **group},
        "one prompt through training": {"prompt_id": 17},
        "by reward": {"high": 0.5, "order": "spread"},
        "a common word": {"search": "eta"},
    }.items():
        show(f"view: {what}", lambda query=query: get(**query), 5)
    assert len(show("view: a rare word", lambda: get(search=RARE), 5)["groups"]) == 1
    status = Path(f"/proc/{view.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    index = sum(f.stat().st_size for f in Path(f"/proc/{view.pid}/fd").iterdir() if f.is_file())
    cpu = sum(view.cpu_times()[:2])
    print(f"view: {peak:.0f} MiB at most, {index / 1e9:.2f} GB of index, {cpu:.0f} s of CPU in all")


def scan(path):
    with path.open() as file:
        return sum(RARE in json.loads(line)["completion"] for line in file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=1_000_000)
    parser.add_argument("--tokens", type=int, default=200, help="Of each completion.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        steps = write(folder := RunFolder(Path(work)), options.rollouts, options.tokens)
        print(f"{options.rollouts:,} rollouts, {folder.rollouts.stat().st_size / 1e9:.2f} GB")
        command = [sys.executable, "-m", "paceline", "view", work, "--port", "0"]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as view:
            try:
                browse(folder, steps, view)
            finally:
                view.terminate()
        grep = ["grep", "-ciF", RARE, folder.rollouts]
        assert show("grep -ciF: a rare word", lambda: subprocess.check_output(grep)) == b"1\n"
        assert show("json.loads of each line: any question", lambda: scan(folder.rollouts)) == 1


if __name__ == "__main__":
    main()
