# A Ray cluster on this machine: a head without a GPU, and a worker with all of them. See docs/cluster.md.
x-node: &node
  image: linearard
  shm_size: 16gb
  ulimits: {memlock: -1}
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set RAY_AUTH_TOKEN to a long random string}
    HF_HOME: /shared/huggingface
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - shared:/shared

services:
  head:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile}
    command: ray start --block --head --num-cpus 0 --dashboard-host 0.0.0.0
    ports:
      - 127.0.0.1:8265:8265
  worker:
    <<: *node
    pull_policy: never
    command: ray start --block --address head:6379
    depends_on: [head]
    restart: on-failure
    gpus: all

volumes:
  shared:
