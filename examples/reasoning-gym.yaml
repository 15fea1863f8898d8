# A task of reasoning-gym, in a few minutes on a CPU. Needs `pip install '.[reasoning-gym]'`.
# No held-out question is trained on.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: reasoning-gym:chain_sum(max_terms=2, max_digits=1)
  eval: reasoning-gym:chain_sum(max_terms=2, max_digits=1)
reward: reasoning-gym
grpo: {steps: 14, prompts_per_step: 4, group_size: 8, max_lag: 1}
sampling: {max_new_tokens: 12}
eval: {samples: 4}
trainer: {lr: 2.0e-5}
