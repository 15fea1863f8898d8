# Every setting, as Paceline understood it.
model:
  name: /srv/example/model
  revision: null
  trust_remote_code: false
  dtype: auto
  max_length: null
  chat_template: null
  chat_template_kwargs: {}
  images: null
  max_image_tokens: 1280
data:
  train: /srv/example/train.jsonl
  eval: null
  prompt_column: null
  answer_column: null
  template: null
  encoding: null
  system_prompt: null
  chat: null
  shuffle: true
  drop_solved_at: null
reward:
- name: '/srv/example/reward.py:parity'
  weight: 1.0
  args: {}
agent:
  name: null
  args: {}
  max_turns: 16
  timeout: 600.0
  limit_reward: 0.0
  workers: 16
scoring:
  timeout: 60.0
  workers: 2
  concurrency: 256
  patience: 300.0
  completions: auto
teacher:
  name: null
  url: null
  revision: null
  weight: 1.0
environments: []
grpo:
  steps: 2
  epochs: null
  prompts_per_step: 2
  group_size: 4
  max_lag: 1
  lead: null
algorithm:
  preset: default
  advantage: normalised
  objective: clip
  ratio: token
  clip_low: 0.2
  clip_high: 0.2
  ratio_cap: 3.0
  average: token
  correction: ratio
  correction_level: token
  correction_min: 0.0
  correction_max: 2.0
  kl: 0.0
  entropy: 0.0
  loss: null
  minibatches: 1
  passes: 1
  dynamic_sampling: false
  max_refills: 8
  overlong_zone: 0.0
  overlong_penalty: 1.0
  mask_truncated: false
sampling:
  max_new_tokens: 10
  temperature: 0.7
  stop: []
  stop_token_ids: []
  top_k: null
  top_p: 1.0
eval:
  every: 0
  samples: 1
  max_prompts: null
  pass_reward: 1.0
  pass_on: null
  max_new_tokens: null
  temperature: null
  top_k: null
  top_p: null
trainer:
  backend: transformers
  lr: 0.001
  warmup_steps: 0
  decay: none
  min_lr: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  micro_batch_tokens: 8192
  listen: '127.0.0.1:0'
  advertise: null
  prometheus: null
  tensor_parallel: 1
  pipeline_parallel: 1
  expert_parallel: 1
  context_parallel: 1
  ranks: 2
  recompute: false
  router_replay: false
  router_dtype: float32
lora:
  rank: null
  alpha: null
  targets: []
  start: null
rollout:
  engine: transformers
  replicas: 1
  tensor_parallel: 1
  pipeline_parallel: 1
  expert_parallel: 1
  nodes: 1
  max_running: null
  kv_cache_gib: null
  max_batch_tokens: null
  batching: dynamic
  quantization: none
  engine_args: {}
  colocate: auto
  lease: 10.0
  stall_timeout: 300.0
  max_retries: 3
  max_restarts: 3
refit:
  transport: auto
  bucket_mib: 256
  delta: auto
  stage: auto
  timeout: 60.0
run:
  dir: /srv/example/run
  seed: 0
  checkpoint_every: 2
  checkpoint_minutes: 30.0
  keep_checkpoints: 2
  resume: false
  deterministic: false
insight:
  tensorboard: true
  wandb: null
slurm:
  partition: null
  account: null
  hours: null
  gpus_per_node: 8
  trainer_nodes: null
  cpus_per_node: null
  memory_gib: null
  grace: 300
  max_requeues: 20
  container: null
  container_runtime: pyxis
  mounts: []
  options: []
