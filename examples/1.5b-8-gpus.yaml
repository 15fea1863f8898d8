# One machine of eight 80 GB GPUs: three train, and five sample.
#   paceline train examples/1.5b-8-gpus.yaml
model: {name: Qwen/Qwen2.5-1.5B-Instruct, max_length: 4096}
data: {train: addition/train.jsonl, eval: addition/test.jsonl}  # Put your own here.
reward: math
grpo: {steps: 500, prompts_per_step: 128, group_size: 8, max_lag: 4}
sampling: {max_new_tokens: 2048}
trainer: {backend: megatron, ranks: 3, micro_batch_tokens: 16384}
rollout: {replicas: 5}
