# The same cluster with simulated workers, which need no GPU and no weights:
#   docker compose -f compose.yaml -f compose.sim.yaml up
services:
  worker:
    image: warmroute-sim
    build: !override
      context: ..
      dockerfile: deploy/router.Dockerfile
      args:
        EXTRAS: ${ROUTER_EXTRAS:-}
    entrypoint: !reset null
    command: worker --engine sim --host 0.0.0.0 --port 8000 --events-port 5557
    volumes: !override
      - models:/models
      - ${FILES:-no-files}:/files:ro
    shm_size: !reset null
    deploy:
      resources: !reset null
  prefill:
    image: warmroute-sim-prefill
    build: !override
      context: ..
      dockerfile: deploy/router.Dockerfile
      args:
        EXTRAS: ${ROUTER_EXTRAS:-}
    entrypoint: !reset null
    command: worker --engine sim --host 0.0.0.0 --port 8000 --events-port 5557
    volumes: !override
      - models:/models
      - ${FILES:-no-files}:/files:ro
    shm_size: !reset null
    deploy:
      resources: !reset null
