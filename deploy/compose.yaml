# A trainer and any number of replicas, on the CPU. See docs/compose.md.
#   docker compose up --scale rollout=2
name: paceline

x-service: &service
  image: ${IMAGE:-paceline:cpu}
  init: true
  # Docker's 64 MB is too little for NCCL and vLLM. This is a limit: nothing is set aside.
  shm_size: 16gb
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  secrets: [token]
  environment:
    PACELINE_TOKEN_FILE: /run/secrets/token
    HF_TOKEN:
    OMP_NUM_THREADS:
  # A trainer checkpoints before it stops, and a replica answers the prompts that it has.
  stop_grace_period: 10m
  healthcheck:
    test: [CMD, paceline, status, --health, "127.0.0.1:7000"]
    interval: 10s
    timeout: 20s
    start_period: 1h

services:
  trainer:
    <<: *service
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        BASE: ${BASE:-python:3.12-slim}
        TORCH_BACKEND: ${TORCH_BACKEND-cpu}
    command:
      - trainer
      - /project/${RUN:-quickstart}.yaml
      - trainer.listen=0.0.0.0:7000
      - trainer.advertise=trainer
      - run.dir=/runs/${RUN:-quickstart}
      - run.resume=true
    ports: ["127.0.0.1::7000"]
    volumes:
      - &project
        type: bind
        source: ${PROJECT:-../examples}
        target: /project
        read_only: true
      - runs:/runs
      - cache:/home/paceline/.cache

  rollout:
    <<: *service
    pull_policy: never # It is the trainer's image.
    command: [rollout, --trainer, "trainer:7000", --listen, "0.0.0.0:7000"]
    restart: on-failure:3
    depends_on:
      trainer: {condition: service_healthy}
    volumes:
      - *project
      - runs:/runs:ro # For the copy of the reward that the run began with.
      - cache:/home/paceline/.cache

secrets:
  token: {environment: PACELINE_TOKEN}

volumes:
  runs:
  cache:
