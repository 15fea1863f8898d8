# On-policy distillation on a CPU: SmolLM2-360M-Instruct teaches the 135M, with no reward.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
data: {train: addition/train.jsonl, eval: addition/test.jsonl, system_prompt: Be brief.}
grpo: {steps: 20, prompts_per_step: 4, group_size: 8}
sampling: {max_new_tokens: 8}
eval: {samples: 8}
trainer: {lr: 1.0e-5}
run: {checkpoint_every: 0}
