# Four machines of eight 80 GB GPUs: two train, and two sample.
#   paceline slurm examples/30b-a3b.yaml --submit
model: {name: Qwen/Qwen3-30B-A3B, max_length: 8192}
data: {train: addition/train.jsonl, eval: addition/test.jsonl}  # Put your own here.
reward: math
grpo: {steps: 500, prompts_per_step: 128, group_size: 8, max_lag: 2}
sampling: {max_new_tokens: 4096}
trainer:
  backend: megatron
  ranks: 16
  tensor_parallel: 2
  pipeline_parallel: 2
  expert_parallel: 8
  recompute: true
  router_replay: true
rollout: {engine: vllm, replicas: 4, tensor_parallel: 4}
slurm: {gpus_per_node: 8}
