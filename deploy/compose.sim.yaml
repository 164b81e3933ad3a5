# The same cluster with simulated workers, which need no GPU and no weights:
#   docker compose -f compose.yaml -f compose.sim.yaml up
services:
  worker:
    image: warmroute-router
    pull_policy: never
    build: !reset null
    entrypoint: !reset null
    environment:
      WARMROUTE_ENGINE: sim
    volumes: !override
      - models:/models
      - ${FILES:-no-files}:/files:ro
    shm_size: !reset null
    deploy:
      resources: !reset null
  prefill:
    image: warmroute-router
    entrypoint: !reset null
    environment:
      WARMROUTE_ENGINE: sim
    volumes: !override
      - models:/models
      - ${FILES:-no-files}:/files:ro
    shm_size: !reset null
    deploy:
      resources: !reset null
