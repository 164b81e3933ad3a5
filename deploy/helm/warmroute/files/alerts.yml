# Tested by tests/deploy/alerts_test.yml. The routers' scrape job must be named warmroute.
groups:
  - name: warmroute-serving
    rules:
      - alert: WarmrouteNoRouter
        expr: absent(up{job="warmroute"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No router answers.

      - alert: WarmrouteRouterDown
        expr: up{job="warmroute"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Router {{ $labels.instance }} does not answer.

      - alert: WarmrouteNoReadyWorker
        expr: >-
          max by (model) (warmroute_model_info)
          unless max by (model) (warmroute_worker_state{state="ready"}) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No worker can serve {{ $labels.model }}. /admin/workers says why.

      # By outcome, since a stream that breaks has status 200.
      - alert: WarmrouteRequestsFailing
        expr: >-
          sum by (model) (
            rate(warmroute_requests_total{model!="",outcome=~"overloaded|unavailable|worker_failed|internal"}[5m])
          ) / sum by (model) (rate(warmroute_requests_total[5m])) > 0.02
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 2% of requests for {{ $labels.model }} fail.

      - alert: WarmrouteLongQueue
        expr: histogram_quantile(0.9, sum by (model, le) (rate(warmroute_queue_time_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in ten for {{ $labels.model }} waits over 10 s. The fleet is too small.

      - alert: WarmrouteWorkerDown
        expr: max by (model, worker) (warmroute_worker_state{state=~"down|ejected"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.worker }} gets no traffic. /admin/workers says why.

      # In a rollout, each worker is refused by the routers of the other version only.
      - alert: WarmrouteWorkerMismatch
        expr: min by (model, worker) (warmroute_worker_state{state="mismatch"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.worker }} renders unlike every router. Run warmroute doctor.

      - alert: WarmrouteRedisDown
        expr: min by (instance) (warmroute_redis_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Router {{ $labels.instance }} has no Redis, so no shared load, quotas or stored responses.

      - alert: WarmrouteReloadRefused
        expr: sum by (instance) (increase(warmroute_reloads_total{result="refused"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Router {{ $labels.instance }} refused a reload. Its log names the key.

      - alert: WarmrouteDatabaseDown
        expr: min by (instance) (warmroute_database_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Router {{ $labels.instance }} has no database, so usage waits and revocations do not reach it.

      - alert: WarmrouteUsageLost
        expr: sum by (instance) (increase(warmroute_usage_dropped_requests_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: Router {{ $labels.instance }} has dropped usage that it could not write.

  - name: warmroute-cache
    rules:
      - alert: WarmrouteNoKvEvents
        expr: >-
          min by (model, worker) (
            warmroute_worker_events_connected
            and on (instance, process, model, worker) warmroute_worker_state{state="ready"} == 1
          ) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: No KV events arrive from {{ $labels.worker }}, so it is routed by history alone.

      - alert: WarmrouteKvEventsLost
        expr: max by (model, worker) (increase(warmroute_worker_event_unrepaired_gaps_total[15m])) > 2
        labels: { severity: warning }
        annotations:
          summary: KV events from {{ $labels.worker }} keep being lost beyond replay.

      - alert: WarmroutePredictionsOff
        expr: >-
          sum by (model) (rate(warmroute_mispredicted_tokens_total[10m]))
          / sum by (model) (rate(warmroute_prompt_tokens_total[10m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The index of {{ $labels.model }} is wrong about over 10% of prompt tokens.

      - alert: WarmrouteCacheThrashing
        expr: >-
          sum by (model) (rate(warmroute_missed_tokens_total{cause=~"evicted|tier_evicted"}[10m]))
          / sum by (model) (rate(warmroute_prompt_tokens_total[10m])) > 0.2
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over 20% of prompt tokens for {{ $labels.model }} were evicted before their next turn.

      - alert: WarmrouteKvMovesFailing
        expr: >-
          sum by (model) (rate(warmroute_failed_kv_moves_total[10m]))
          / sum by (model) (rate(warmroute_kv_moves_total[10m])) > 0.2
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over 20% of KV moves for {{ $labels.model }} fail, so their prompts are computed again.

      - alert: WarmrouteFastEngineDropped
        expr: max by (model) (warmroute_engine_step_backs_total) > 0
        labels: { severity: warning }
        annotations:
          summary: A fast engine differed from the reference on {{ $labels.model }}, and is no longer used.

      - alert: WarmrouteConversationCacheWrong
        expr: max by (instance) (warmroute_conversation_cache_step_backs_total) > 0
        labels: { severity: warning }
        annotations:
          summary: The conversation cache of router {{ $labels.instance }} differed from a plain rendering.
