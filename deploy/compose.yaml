# vLLM workers on this machine's GPUs, router replicas behind one port, Redis, Prometheus and Grafana.
# Settings are in .env (see .env.example), and up.sh starts it all.
name: warmroute

# The router and the workers must render alike, so both take these.
x-model: &model
  WARMROUTE_MODEL: ${WARMROUTE_MODEL:?set it in .env}
  WARMROUTE_REVISION: ${WARMROUTE_REVISION:-}
  WARMROUTE_SERVED_MODEL_NAME: ${WARMROUTE_SERVED_MODEL_NAME:-}
  WARMROUTE_TOKENIZER: ${WARMROUTE_TOKENIZER:-}
  WARMROUTE_CHAT_TEMPLATE: ${WARMROUTE_CHAT_TEMPLATE:-}
  WARMROUTE_DEFAULT_CHAT_TEMPLATE_KWARGS: ${WARMROUTE_DEFAULT_CHAT_TEMPLATE_KWARGS:-}
  WARMROUTE_TRUST_REMOTE_CODE: ${WARMROUTE_TRUST_REMOTE_CODE:-}
  WARMROUTE_TRUST_REQUEST_CHAT_TEMPLATE: ${WARMROUTE_TRUST_REQUEST_CHAT_TEMPLATE:-}
  WARMROUTE_CONTROL_TOKENS_IN_CONTENT: ${WARMROUTE_CONTROL_TOKENS_IN_CONTENT:-}
  WARMROUTE_SYSTEM_MESSAGES: ${WARMROUTE_SYSTEM_MESSAGES:-}
  WARMROUTE_STRICT: ${WARMROUTE_STRICT:-}
  WARMROUTE_CONFIG: ${WARMROUTE_CONFIG:-}
  WARMROUTE_WORKER_API_KEY: ${WARMROUTE_WORKER_API_KEY:-}
  HF_TOKEN: ${HF_TOKEN:-}
  HTTPS_PROXY: ${HTTPS_PROXY:-}
  HF_HUB_DISABLE_TELEMETRY: "1"

# Workers get all of .env. These are blanked, so that they hold no other service's secret, and an edit leaves them be.
x-not-for-workers: &not-for-workers
  WARMROUTE_API_KEY: ""
  WARMROUTE_ADMIN_KEY: ""
  WARMROUTE_VIEWER_KEY: ""
  GRAFANA_PASSWORD: ""
  REDIS_PASSWORD: ""
  DATABASE_PASSWORD: ""
  WARMROUTE_DATABASE: ""
  WORKERS: ""
  PREFILL_WORKERS: ""
  HAND_OVER_SECONDS: ""
  WARMROUTE_PREFILL_SPLIT: ""
  ROUTERS: ""
  WARMROUTE_ALIAS: ""
  WARMROUTE_CORS_ORIGIN: ""
  ROUTER_EXTRAS: ""
  GATEWAY_ADDRESS: ""
  GATEWAY_PORT: ""
  GRAFANA_ADDRESS: ""
  GRAFANA_PORT: ""
  COMPOSE_FILE: ""

x-service: &service
  restart: unless-stopped
  security_opt: [no-new-privileges:true]
  logging:
    driver: local # rotated, unlike the default

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 5

x-warmroute-health: &warmroute-health
  <<: *health
  test:
    - CMD
    - python3
    - -c
    - from http.client import HTTPConnection as C; c = C("127.0.0.1", 8000); c.request("GET", "/health");
      raise SystemExit(c.getresponse().status != 200)

services:
  gateway:
    <<: *service
    image: haproxy:3.2-alpine
    command: [haproxy, -W, -db, -f, /usr/local/etc/haproxy/haproxy.cfg]
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    ports:
      - ${GATEWAY_ADDRESS:-127.0.0.1}:${GATEWAY_PORT:-8000}:8000
    networks: [front]
    depends_on: [router]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8000/ready"]
      start_period: 60m # until the first worker has loaded
    stop_signal: SIGUSR1 # lets open requests end
    stop_grace_period: 140s

  router:
    <<: *service
    image: warmroute-router
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/router.Dockerfile
      args:
        EXTRAS: ${ROUTER_EXTRAS:-}
    command: [serve, --host, 0.0.0.0, --port, "8000", --worker, "dns+http://worker:8000"]
    environment:
      <<: *model
      WARMROUTE_API_KEY: ${WARMROUTE_API_KEY:?set it in .env}
      WARMROUTE_ADMIN_KEY: ${WARMROUTE_ADMIN_KEY:?set it in .env}
      WARMROUTE_VIEWER_KEY: ${WARMROUTE_VIEWER_KEY:-}
      WARMROUTE_REDIS: redis://redis:6379
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
      WARMROUTE_ALIAS: ${WARMROUTE_ALIAS:-}
      WARMROUTE_CORS_ORIGIN: ${WARMROUTE_CORS_ORIGIN:-}
      WARMROUTE_PREFILL_WORKER: ${PREFILL_WORKERS:+dns+http://prefill:8000}
      WARMROUTE_PREFILL_SPLIT: ${WARMROUTE_PREFILL_SPLIT:-}
      WARMROUTE_DATABASE: ${WARMROUTE_DATABASE:-${DATABASE_PASSWORD:+postgresql://warmroute@database/warmroute}}
      PGPASSWORD: ${DATABASE_PASSWORD:-}
    volumes:
      - models:/models
      - ${FILES:-no-files}:/files:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    networks: [front, private, accounts]
    depends_on: [redis, database, worker, prefill] # so that they stop after the routers have drained
    deploy:
      replicas: ${ROUTERS:-2}
    healthcheck:
      <<: *warmroute-health
      start_period: 5m
    stop_grace_period: 140s # drain_timeout_s, and a margin

  prefill: &worker
    <<: *service
    image: warmroute-worker
    pull_policy: never # the service below builds it
    entrypoint: [claim-gpus.sh, /gpu-claims, "${TENSOR_PARALLEL_SIZE:-1}", warmroute]
    command: >-
      worker --host 0.0.0.0 --port 8000 --events-port 5557
      -- --tensor-parallel-size ${TENSOR_PARALLEL_SIZE:-1} --shutdown-timeout 120 ${VLLM_FLAGS:-}
    env_file: [{ path: .env, required: false }] # for what the operator adds, such as VLLM_* and NCCL_*
    environment: &worker-environment
      <<: [*model, *not-for-workers]
      GPUS: ${GPUS:-}
      WARMROUTE_ALLOW_UNAUTHENTICATED: "true" # only the routers share a network with the workers
      WARMROUTE_CPU_TIER_GIB: ${WARMROUTE_CPU_TIER_GIB:-}
      WARMROUTE_PEER_PULL: ${WARMROUTE_PEER_PULL:-}
      WARMROUTE_ROLE: prefill
    volumes:
      - models:/models
      - ${FILES:-no-files}:/files:ro
      - gpu-claims:/gpu-claims
    init: true # reaps vLLM's own processes
    # A ceiling, of which only what is used takes memory. The CPU tier lives here, and raises it to 1016gb.
    shm_size: ${WORKER_SHM_SIZE:-${WARMROUTE_CPU_TIER_GIB:+10}16gb}
    networks: [private, downloads]
    deploy:
      replicas: ${PREFILL_WORKERS:-0}
      resources: &gpus
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    healthcheck:
      <<: *warmroute-health
      start_period: 60m # to download and load the weights
    stop_grace_period: 140s

  worker:
    <<: *worker
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/worker.Dockerfile
      args:
        VLLM_IMAGE: ${VLLM_IMAGE:-vllm/vllm-openai:v0.36.0}
    environment:
      <<: *worker-environment
      WARMROUTE_ROLE: ${PREFILL_WORKERS:+decode}
    deploy:
      replicas: ${WORKERS:-2}
      resources: *gpus

  database:
    <<: *service
    image: postgres:17.6-alpine
    environment:
      POSTGRES_USER: warmroute
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:-}
    volumes:
      - database:/var/lib/postgresql/data
    networks: [accounts]
    deploy:
      replicas: 0${DATABASE_PASSWORD:+1} # none without a password
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --quiet, --host, 127.0.0.1, --username, warmroute]
      start_period: 2m

  redis:
    <<: *service
    image: redis:7.4-alpine
    # It saves nothing, since the routers refill it.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    networks: [private]
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    environment:
      VIEWER_KEY: ${WARMROUTE_VIEWER_KEY:-} # Compose replaces a container for a new variable, but not for a new config
    configs:
      - { source: viewer-key, target: /etc/prometheus/viewer-key }
    networks: [front]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      start_period: 2m

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports:
      - ${GRAFANA_ADDRESS:-127.0.0.1}:${GRAFANA_PORT:-3000}:3000
    networks: [front]
    depends_on: [prometheus]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      start_period: 2m

configs:
  viewer-key:
    content: ${WARMROUTE_VIEWER_KEY:-none} # without it, Prometheus gets only the sums over all tenants

networks:
  front: {}
  # KV events carry prompts and salts with no authentication, so only the routers join the workers.
  private:
    internal: true
  accounts:
    internal: true
  downloads: {} # the workers' way out to the model hub

volumes:
  models: {}
  no-files: {}
  gpu-claims: {}
  database: {}
  prometheus: {}
  grafana: {}
