# On-policy distillation on a CPU: SmolLM2-360M-Instruct teaches the 135M, with no reward.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
data: {train: addition/train.jsonl, eval: addition/test.jsonl}
grpo: {steps: 16, prompts_per_step: 8, group_size: 2}
sampling: {max_new_tokens: 16}
eval: {samples: 2}
trainer: {lr: 2.0e-5}
