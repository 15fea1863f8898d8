# A few minutes on a laptop's CPU. The prompts are "What is a + b?" for a and b from 1 to 20;
# no held-out pair is trained on, in either order. The model learns to answer and stop,
# not arithmetic.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: addition/train.jsonl, eval: addition/test.jsonl}
reward: addition/reward.py:right_and_brief
grpo: {steps: 14, prompts_per_step: 4, group_size: 8, max_lag: 1}
sampling: {max_new_tokens: 12, temperature: 1.0}
eval: {samples: 4}
trainer: {lr: 2.0e-5}
run: {seed: 0, checkpoint_every: 7}
