# A guessing game behind an OpenEnv server, on a CPU. Needs `pip install '.[openenv]'`, and
# `python examples/guess/server.py` running.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: guess/train.jsonl}
agent: {name: openenv, args: {url: "http://127.0.0.1:8001"}, max_turns: 3, workers: 2}
grpo: {steps: 3, prompts_per_step: 2, group_size: 4}
sampling: {max_new_tokens: 8}
trainer: {lr: 2.0e-5}
