# Two environments on a laptop's CPU: sums in one reply, and an agent that is told when it is
# wrong. Needs `pip install openai`.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: addition/train.jsonl, eval: addition/test.jsonl}
sampling: {max_new_tokens: 12}
environments:
  - name: sums
    weight: 3
    data: {drop_solved_at: 1}
    reward: math
    sampling: {stop: "\n"}
  - name: second-try
    agent: {name: addition/second_try.py:play}
    sampling: {max_new_tokens: 20}
grpo: {steps: 6, prompts_per_step: 4, group_size: 8}
eval: {temperature: 0, max_prompts: 16, every: 3, keep_best: true}
trainer: {lr: 2.0e-5}
