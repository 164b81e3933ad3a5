#!/bin/sh
# up.sh [--sim] [MODEL]: starts the Compose cluster.
#
# The first run writes .env from .env.example, with random secrets and one worker for each group of
# TENSOR_PARALLEL_SIZE GPUs. Later runs keep it. --sim starts simulated workers, which need no GPU.
set -eu
cd "$(dirname "$0")"

fail() {
    echo "up.sh: $1" >&2
    exit 1
}

compose() {
    if docker compose version >/dev/null 2>&1; then docker compose "$@"; else docker-compose "$@"; fi
}

secret() {
    od -An -N24 -tx1 /dev/urandom | tr -d ' \n'
}

count_workers() {
    size=${TENSOR_PARALLEL_SIZE:-1}
    case $size in 0* | *[!0-9]*) fail "TENSOR_PARALLEL_SIZE must be a positive number" ;; esac
    gpus=${GPUS:-$(nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null)} ||
        fail "nvidia-smi finds no GPU; for simulated workers, run: $0 --sim"
    groups=$(($(echo "$gpus" | tr , ' ' | wc -w) / size))
    [ "$groups" -gt 0 ] || fail "there are fewer GPUs than TENSOR_PARALLEL_SIZE=$size"
    echo "$groups"
}

# Fills in .env.example from the environment, so a variable given to the first run is kept.
write_env() {
    if [ "$simulated" ]; then
        export COMPOSE_FILE=compose.yaml:compose.sim.yaml
    else
        WORKERS=${WORKERS:-$(count_workers)}
        export WORKERS
    fi
    export WARMROUTE_API_KEY="${WARMROUTE_API_KEY:-$(secret)}" WARMROUTE_ADMIN_KEY="${WARMROUTE_ADMIN_KEY:-$(secret)}"
    export REDIS_PASSWORD="${REDIS_PASSWORD:-$(secret)}" GRAFANA_PASSWORD="${GRAFANA_PASSWORD:-$(secret)}"
    umask 077
    awk -F= -v quote="'" '
        /^[A-Z_]+=/ && ENVIRON[$1] != "" {
            value = ENVIRON[$1]
            if (value !~ /^[A-Za-z0-9_.,:\/-]*$/) {
                gsub(quote, "\\" quote, value)
                value = quote value quote
            }
            $0 = $1 "=" value
        }
        { print }' .env.example >.env
    echo "Wrote $PWD/.env, which holds the keys."
}

simulated=''
if [ "${1:-}" = --sim ]; then
    simulated=yes
    shift
fi
case $#:${1:-} in
0:) ;;
1:[!-]*) export WARMROUTE_MODEL="$1" ;;
*) fail "usage: $0 [--sim] [MODEL]" ;;
esac

if [ ! -e .env ]; then
    write_env
elif [ "$simulated" ] && ! grep -q '^COMPOSE_FILE=.*compose.sim.yaml' .env; then
    fail "$PWD/.env is for GPU workers; set COMPOSE_FILE there, or delete it"
elif [ $# -gt 0 ] && ! tr -d "'\"\r" <.env | grep -qxF "WARMROUTE_MODEL=$1"; then
    fail "$PWD/.env names another model; change WARMROUTE_MODEL there"
fi

compose up --detach --build --wait
echo "Gateway: http://$(compose port gateway 8000)/v1 (WARMROUTE_API_KEY), and /status (WARMROUTE_ADMIN_KEY)"
echo "Grafana: http://$(compose port grafana 3000) (admin, GRAFANA_PASSWORD)"
