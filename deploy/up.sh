#!/bin/sh
# up.sh [--sim] [MODEL]: starts the Compose cluster, or brings it in line with .env while it serves.
#
# The first run writes .env from .env.example, with random secrets and as many workers as the GPUs
# allow. Later runs keep it. --sim starts simulated workers, which need no GPU.
set -euf
cd "$(dirname "$0")"
. ./roll.sh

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
    # shellcheck disable=SC2086 # the flags are several words
    size=$(./count-gpus.sh "${TENSOR_PARALLEL_SIZE:-1}" ${VLLM_FLAGS:-})
    case ${PREFILL_WORKERS:-} in 0* | *[!0-9]*) fail "PREFILL_WORKERS must be empty or a positive number" ;; esac
    gpus=${GPUS:-$(nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null)} ||
        fail "nvidia-smi finds no GPU; for simulated workers, run: $0 --sim"
    groups=$(($(echo "$gpus" | tr , ' ' | wc -w) / size - ${PREFILL_WORKERS:-0}))
    [ "$groups" -gt 0 ] ||
        fail "there are too few GPUs: each worker takes $size (TENSOR_PARALLEL_SIZE, VLLM_FLAGS), as does each of PREFILL_WORKERS"
    echo "$groups"
}

# A variable of .env as Compose reads it: the last one given, without quotes, comment or surrounding space.
value_in_env() {
    tr -d '\r' <.env | sed "1s/^$(printf '\357\273\277')//" | sed -n -E \
        -e "s/^[[:space:]]*(export[[:space:]]+)?$1[[:space:]]*[=:][[:space:]]*//" -e 't found' -e d -e ':found' \
        -e "s/^\"([^\"]*)\".*/\\1/p" -e t -e "s/^'([^']*)'.*/\\1/p" -e t \
        -e 's/ #.*//' -e 's/[[:space:]]+$//' -e p | tail -n 1
}

# setting NAME DEFAULT. As in Compose, the shell's variable beats that of .env.
setting() {
    value=$(printenv "$1" || value_in_env "$1")
    echo "${value:-$2}"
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
    export WARMROUTE_VIEWER_KEY="${WARMROUTE_VIEWER_KEY:-$(secret)}"
    export REDIS_PASSWORD="${REDIS_PASSWORD:-$(secret)}" GRAFANA_PASSWORD="${GRAFANA_PASSWORD:-$(secret)}"
    [ "${WARMROUTE_DATABASE:-}" ] || export DATABASE_PASSWORD="${DATABASE_PASSWORD:-$(secret)}"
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
elif [ "$simulated" ] && ! value_in_env COMPOSE_FILE | grep -qF compose.sim.yaml; then
    fail "$PWD/.env is for GPU workers; set COMPOSE_FILE there, or delete it"
elif [ $# -gt 0 ] && [ "$(value_in_env WARMROUTE_MODEL)" != "$1" ]; then
    fail "$PWD/.env names another model; change WARMROUTE_MODEL there"
fi

# An attestation holds the time of the build, so each run would give new images, and replace everything.
BUILDX_NO_DEFAULT_ATTESTATIONS=1 compose build
roll
compose up --detach --no-build --wait
echo "Gateway: http://$(compose port gateway 8000)/v1 (WARMROUTE_API_KEY), and /status (WARMROUTE_ADMIN_KEY)"
echo "Grafana: http://$(compose port grafana 3000) (admin, GRAFANA_PASSWORD)"
