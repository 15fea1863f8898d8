# GSM8K on one 80 GB GPU. Put train.jsonl and test.jsonl, as published in
# https://github.com/openai/grade-school-math, into examples/gsm8k/, or name them:
#   paceline train examples/gsm8k.yaml data.train=train.jsonl data.eval=test.jsonl
# This recipe has not been run. Its learning rate and length limit are those of verl's GRPO example
# for GSM8K, which has 1,024 prompts a step and a KL weight of 0.001.
model: {name: Qwen/Qwen2.5-1.5B-Instruct}
data: {train: gsm8k/train.jsonl, eval: gsm8k/test.jsonl}
reward: math
grpo: {steps: 200, prompts_per_step: 32, group_size: 8, max_lag: 4}
sampling: {max_new_tokens: 1024, temperature: 1.0}
eval: {every: 50}
trainer: {lr: 1.0e-6}
