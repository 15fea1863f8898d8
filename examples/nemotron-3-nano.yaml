# Three machines of eight 80 GB GPUs: two train, and one samples.
#   paceline slurm examples/nemotron-3-nano.yaml --submit
model: {name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16, max_length: 8192}
data: {train: addition/train.jsonl, eval: addition/test.jsonl}  # Put your own here.
reward: math
grpo: {steps: 500, prompts_per_step: 128, group_size: 8, max_lag: 4}
sampling: {max_new_tokens: 4096}
trainer: {backend: megatron, ranks: 16, tensor_parallel: 2, expert_parallel: 8, recompute: true}
rollout: {engine: megatron, replicas: 4, tensor_parallel: 2, expert_parallel: 2}
slurm: {gpus_per_node: 8}
