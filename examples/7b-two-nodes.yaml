# Two machines of eight 80 GB GPUs: one trains, and one samples.
#   paceline slurm examples/7b-two-nodes.yaml --submit
model: {name: Qwen/Qwen2.5-7B-Instruct, max_length: 8192}
data: {train: addition/train.jsonl, eval: addition/test.jsonl}  # Put your own here.
reward: math
grpo: {steps: 500, prompts_per_step: 128, group_size: 8, max_lag: 2}
sampling: {max_new_tokens: 4096}
trainer: {backend: megatron, ranks: 8, tensor_parallel: 2}
rollout: {engine: vllm, replicas: 8}
slurm: {gpus_per_node: 8}
