# A model grades the answers, on a CPU. Any OpenAI-compatible server will do as the judge:
#   paceline serve --model HuggingFaceTB/SmolLM2-1.7B-Instruct --port 8000
# One so small is a poor judge, and takes 7 GB. If the server wants a key, set JUDGE_API_KEY.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: judge/train.jsonl}
reward:
  name: judge
  args:
    url: http://127.0.0.1:8000/v1
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    rubric: The response names the reference city. Reply with the score alone.
    timeout: 120
    request: {temperature: 0, max_tokens: 24}
scoring: {timeout: 300}
grpo: {steps: 2, prompts_per_step: 2, group_size: 4}
sampling: {max_new_tokens: 16}
trainer: {lr: 2.0e-5}
