"""Made-up runs, written by the trainer's own writer."""

import json
from dataclasses import replace

from paceline.run_folder import RunFolder
from paceline.types import Group, Turn
from tests.support.groups import completion, group
from trainer_svc.metrics.jsonl import append_rows, rollout_rows

HOSTILE = (
    """</pre><script>alert("x")</script><img src=x onerror=alert(1)> &lt; {{ 7 }} \\boxed{É}"""
)


def sums(step, prompt_id, word):
    """Has four completions, of which `step + prompt_id` modulo 5 are right."""
    right = (step + prompt_id) % 5
    completions = [
        replace(completion([5, 6], float(n < right)), text=f"{word} {step}.{prompt_id}.{n}!")
        for n in range(4)
    ]
    row = {"prompt": f"Sum {prompt_id}", "answer": 7000 + prompt_id}
    prompt = replace(group([1], [], prompt_id).prompt, row=row, epoch=step, environment="sums")
    return Group(prompt, completions)


def tools(step):
    """Has two unscored episodes, with hostile text wherever a user's text goes."""
    question = {"role": "user", "content": HOSTILE}
    messages = [
        question,
        {"role": "assistant", "content": '{"city": "Oslo"}'},
        {"role": "tool", "content": f"Snow on day {step}."},
        {"role": "assistant", "content": HOSTILE},
    ]
    one = completion([5], None)
    episode = replace(one, text=HOSTILE, turns=(Turn(one.tokens, 1, False),))
    episode = replace(episode, messages_json=json.dumps(messages), extra={HOSTILE: HOSTILE})
    row = {"prompt": [question], "answer": HOSTILE}
    prompt = replace(group([1], []).prompt, row=row, epoch=step, environment="tools")
    return Group(prompt, [episode] * 2)


def write_steps(root, steps, word="Try"):
    """Appends steps that each have three groups of `sums`, and one of `tools`."""
    root.mkdir(exist_ok=True, parents=True)
    folder = RunFolder(root)
    for step in steps:
        groups = [*(sums(step, n, word) for n in range(3)), tools(step)]
        advantages = [[c.reward and c.reward / 2 for c in g.completions] for g in groups]
        append_rows(folder.rollouts, rollout_rows(step, groups, advantages))
        metrics = {"reward/mean": step / 100, "grad_norm": None, f"rewards/{HOSTILE}": 1}
        append_rows(folder.metrics, [{"step": step, **metrics, word: step}])
    return folder
