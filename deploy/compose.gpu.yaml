# Moves compose.yaml to NVIDIA GPUs, with vLLM and Megatron-Core. See docs/compose.md.
#   docker compose -f compose.yaml -f compose.gpu.yaml up --scale rollout=3

x-gpus: &gpus
  image: ${IMAGE:-paceline:gpu}
  # Every container sees every GPU, and claims its own among them.
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  volumes: [claims:/claims]
  ulimits: {memlock: -1}

services:
  trainer:
    <<: *gpus
    build:
      args:
        BASE: ${BASE:-python:3.12}
        EXTRAS: ${EXTRAS-vllm,megatron}
        TORCH_BACKEND: ${TORCH_BACKEND-}
    entrypoint: [claim-gpus, "${TRAINER_GPUS:-1}", paceline]

  rollout:
    <<: *gpus
    entrypoint: [claim-gpus, "${REPLICA_GPUS:-1}", paceline]

volumes:
  claims:
