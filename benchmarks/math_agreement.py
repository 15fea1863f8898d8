"""The `math` reward against the labels of GSM8K's example_model_solutions.jsonl."""

import argparse
import json
import time
from pathlib import Path

from paceline.rewards import math_reward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solutions", type=Path)
    rows = map(json.loads, parser.parse_args().solutions.read_text().splitlines())
    cases = [(row["ground_truth"], v) for row in rows for v in row.values() if isinstance(v, dict)]
    began = time.monotonic()
    scores = math_reward([case["solution"] for _, case in cases], [truth for truth, _ in cases])
    seconds = time.monotonic() - began
    wrong = [
        pair for pair, score in zip(cases, scores, strict=True) if score != pair[1]["is_correct"]
    ]
    for truth, case in wrong:
        print(f"labelled {case['is_correct']}: {case['solution'][-60:]!r} against {truth[-12:]!r}")
    print(f"{1 - len(wrong) / len(cases):.2%} of {len(cases)} labels agree, in {seconds:.2f} s")


if __name__ == "__main__":
    main()
