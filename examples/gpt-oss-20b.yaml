# Two machines of eight 80 GB GPUs: one trains, and one samples. MXFP4 is dequantised on loading.
#   paceline slurm examples/gpt-oss-20b.yaml --submit
model: {name: openai/gpt-oss-20b, max_length: 8192}
data: {train: addition/train.jsonl, eval: addition/test.jsonl}  # Put your own here.
reward: math
grpo: {steps: 500, prompts_per_step: 64, group_size: 8, max_lag: 2}
sampling: {max_new_tokens: 4096}
trainer: {backend: megatron, ranks: 8, tensor_parallel: 2, expert_parallel: 8, recompute: true}
rollout: {engine: megatron, replicas: 4, tensor_parallel: 2, expert_parallel: 2}
slurm: {gpus_per_node: 8}
