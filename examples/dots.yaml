# SmolVLM learns to count dots, on a CPU. First draw them: python examples/dots/draw.py
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  max_image_tokens: 64 # One tile, in place of 17.
  dtype: bfloat16 # Use float32 on a CPU that has no bfloat16 instructions.
data: {train: dots/data/train.jsonl, eval: dots/data/test.jsonl}
reward: dots/reward.py:counted
grpo: {steps: 16, prompts_per_step: 6, group_size: 16, max_lag: 1}
sampling: {max_new_tokens: 3, temperature: 1.0}
eval: {samples: 16}
# Only the language model has layers of these names, so the vision tower needs no backward pass.
lora: {rank: 8, targets: [gate_proj, up_proj, down_proj]}
trainer: {lr: 3.0e-4}
run: {seed: 0}
