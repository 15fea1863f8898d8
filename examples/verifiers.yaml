# A taskset of verifiers, run locally, on a CPU. verifiers has a Python environment of its own:
#   python -m venv .venv-verifiers && .venv-verifiers/bin/pip install verifiers==0.4.0 uv
#   .venv-verifiers/bin/python examples/verifiers/bridge.py sums
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: verifiers/tasks.jsonl}
agent: {name: verifiers/agent.py:play, workers: 2}
grpo: {steps: 3, prompts_per_step: 2, group_size: 4}
sampling: {max_new_tokens: 16}
trainer: {lr: 2.0e-5}
