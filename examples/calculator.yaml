# GSM8K with a calculator tool, on one 80 GB GPU. Needs `pip install openai`, and the data that
# gsm8k.yaml describes.
model: {name: Qwen/Qwen2.5-1.5B-Instruct, max_length: 4096}
data: {train: gsm8k/train.jsonl, eval: gsm8k/test.jsonl}
agent: {name: calculator/agent.py:solve, max_turns: 8}
grpo: {steps: 200, prompts_per_step: 16, group_size: 8, max_lag: 2}
sampling: {max_new_tokens: 512}
eval: {every: 50, max_prompts: 256}
