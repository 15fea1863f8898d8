# A task of reasoning-gym, in a few minutes on a CPU. Needs `pip install '.[reasoning-gym]'`.
# No held-out question is trained on. The model learns to give the bare number that the task's
# scorer wants. With more tokens it settles for "8 + 3 = 11", which gets partial credit.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: reasoning-gym:chain_sum(max_terms=2, max_digits=1)
  eval: reasoning-gym:chain_sum(max_terms=2, max_digits=1)
  template: "{{prompt}} ? Answer with only the number."
reward: reasoning-gym
grpo: {steps: 28, prompts_per_step: 4, group_size: 16}
sampling: {max_new_tokens: 4}
eval: {samples: 4}
trainer: {lr: 2.0e-5}
