# shellcheck shell=sh disable=SC2046,SC2086 # lists of names and flags are split into words
# The part of up.sh that changes a cluster while it serves. Compose alone replaces all copies of a service at once.
#
# New routers start beside the old ones. A worker has no spare GPU to start on, so workers are drained and replaced
# one at a time. Each step looks at what runs now, so after an interruption a second run goes on from there.

# containers SERVICE [FILTER]: the names of its containers, oldest first.
containers() {
    docker ps --all --format '{{.Names}}' --filter "label=com.docker.compose.project=$project" \
        --filter "label=com.docker.compose.service=$1" --filter label=com.docker.compose.oneoff=False \
        ${2:+--filter "$2"} | sort -V
}

count() {
    echo $#
}

# only NAMES, except NAMES: filters for lists with one name on each line.
only() {
    grep -xF "$1" || true
}

except() {
    grep -vxF "$1" || true
}

# outdated SERVICE: the containers that Compose would replace.
outdated() {
    plan=$(compose --progress plain up --dry-run --detach --no-deps --no-build \
        --scale "$1=$(count $(containers "$1"))" "$1" 2>&1) || fail "$plan"
    containers "$1" | only "$(echo "$plan" | sed -n -E 's/.*Container ([^ ]+) +Recreate.*/\1/p')"
}

# Broken ones serve nobody, and the newest have the least in their caches.
least_useful_first() {
    containers "$1" | except "$(containers "$1" health=healthy)"
    containers "$1" health=healthy | sort -rV
}

address() {
    docker inspect --format "{{(index .NetworkSettings.Networks \"${project}_private\").IPAddress}}" "$1"
}

# ask ROUTERS ACTION [ADDRESS]
ask() {
    [ "$1" ] || return
    for router in $1; do
        docker exec --interactive "$router" python3 - "$2" "${3:-}" <ask_router.py || return
    done
}

routers() {
    containers router health=healthy
}

new_routers() {
    routers | except "$old_routers"
}

# grow SERVICE COUNT: starts containers with the new settings until there are that many, and waits for those.
grow() {
    healthy=$(containers "$1" health=healthy)
    present=$(count $(containers "$1"))
    compose up --detach --no-deps --no-build --no-recreate --scale "$1=$((present > $2 ? present : $2))" "$1"
    for name in $(containers "$1" | except "$healthy" | except "$old_routers" | except "$old_workers"); do
        await "$1" "$name"
    done
}

# await SERVICE CONTAINER
await() {
    restarts=$(docker inspect --format '{{.RestartCount}}' "$2")
    while state=$(docker inspect --format '{{.State.Status}} {{.State.Health.Status}} {{.RestartCount}}' "$2") &&
        [ "$state" = "running starting $restarts" ]; do
        sleep 1
    done
    if [ "$state" = "running healthy $restarts" ]; then
        if [ "$1" = router ] || ask "$(new_routers)" admit "$(address "$2")"; then return; fi
    else
        docker logs --tail 20 "$2" >&2
    fi
    docker rm --force "$2" >/dev/null # or a second run would count on it, and go on to the next
    fail "$2 cannot serve, for the reason above. The others go on: mend .env, and run this again"
}

# Docker sends SIGTERM, and waits for stop_grace_period.
remove() {
    docker stop "$1" >/dev/null
    docker rm "$1" >/dev/null
}

retire_old_routers() {
    [ "$old_routers" ] || return 0
    ask "$(new_routers)" ready || fail "the new routers are not ready, for the reason above. The old ones go on"
    for router in $old_routers; do
        sleep 3 # until the gateway has seen the new routers, and the loss of the last old one
        echo "Stopping $router, once its requests have ended"
        remove "$router"
    done
    old_routers=''
}

retire_worker() {
    if [ "$(docker inspect --format '{{.State.Health.Status}}' "$1")" = healthy ]; then
        echo "Draining $1"
        draining=$(address "$1")
        ask "$(routers)" drain "$draining"
        if docker inspect --format '{{.Config.Env}}' "$1" | grep -qiE 'WARMROUTE_PEER_PULL=(true|1|yes|on)'; then
            echo "It stays for $hand_over_s s, so that the others can pull its KV"
            sleep "$hand_over_s"
        fi
    fi
    remove "$1"
    end_drain
    old_workers=$(echo "$old_workers" | except "$1") # Compose may give its name to the next new one
}

end_drain() {
    [ -z "$draining" ] || ask "$(routers)" undrain "$draining" 2>/dev/null || true # they may have forgotten it
    draining=''
}

# The locks of claim-gpus.sh cover whole groups, so groups of two sizes would share GPUs.
refuse_another_gpu_count() {
    for name in $(containers worker health=healthy); do
        [ "$(./count-gpus.sh 1 $(docker inspect --format '{{join .Args " "}}' "$name"))" = \
            "$(./count-gpus.sh "$(setting TENSOR_PARALLEL_SIZE 1)" $(setting VLLM_FLAGS ''))" ] ||
            fail "workers cannot change their number of GPUs one by one. First run, in $PWD: docker compose down"
    done
}

wanted() {
    compose config |
        awk -v service="  $1:" '$0 == service { found = 1 } found && /^      replicas:/ && !told++ { print $2 }'
}

roll() {
    project=$(compose config | sed -n 's/^name: //p')
    [ "$(routers)" ] && [ "$(containers worker health=healthy)" ] || return 0 # nothing serves
    refuse_another_gpu_count
    hand_over_s=$(setting HAND_OVER_SECONDS 120) draining=''
    case $hand_over_s in *[!0-9]*) fail "HAND_OVER_SECONDS must be a whole number" ;; esac
    trap end_drain EXIT
    trap 'exit 130' INT TERM

    old_routers=$(outdated router)
    old_workers=$(outdated prefill && outdated worker)
    compose up --detach --no-deps --no-build redis database
    grow router $(($(count $old_routers) + $(wanted router)))
    # After a change of render_version or of the workers' key, only the old routers can use the old workers.
    if [ "$old_routers" ] && ask "$(new_routers)" fits 2>/dev/null; then retire_old_routers; fi

    for service in prefill worker; do
        surplus=$(($(count $(containers $service)) - $(wanted $service)))
        for leaving in $(least_useful_first $service | awk "NR <= $surplus"); do retire_worker "$leaving"; done
    done
    for service in prefill worker; do
        grow $service "$(wanted $service)"
    done
    for service in prefill worker; do
        for leaving in $(least_useful_first $service | only "$old_workers"); do
            # Old routers go when half of the workers are new, since each kind of router gets half of the requests.
            total=$(count $(containers worker)) old=$(count $(containers worker | only "$old_workers"))
            [ $((old * 2)) -gt "$total" ] || retire_old_routers
            [ "$service:$total" != worker:1 ] || echo "Requests fail until the only worker is back"
            retire_worker "$leaving"
            grow $service "$(wanted $service)"
        done
    done
    retire_old_routers
}
