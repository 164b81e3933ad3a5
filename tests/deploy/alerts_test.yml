# For `promtool test rules`. Each alert has a series that must fire it and a near one that must not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: routers
    interval: 1m
    input_series:
      - { series: 'up{job="warmroute",instance="a"}', values: 0x20 }
      - { series: 'up{job="warmroute",instance="b"}', values: 1x10 0x10 }
      - { series: 'warmroute_redis_up{instance="a"}', values: 0x20 }
      - { series: 'warmroute_redis_up{instance="b"}', values: 1x8 0 0 1x10 }
      - { series: 'warmroute_reloads_total{instance="a",result="refused"}', values: 0 1x20 }
      - { series: 'warmroute_reloads_total{instance="b",result="ok"}', values: 0 1x20 }
    alert_rule_test:
      - { alertname: WarmrouteNoRouter, eval_time: 10m, exp_alerts: [] }
      - alertname: WarmrouteNoRouter
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No router answers. }
      - alertname: WarmrouteRouterDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, job: warmroute, instance: a }
            exp_annotations: { summary: Router a does not answer. }
      - alertname: WarmrouteRedisDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Router a has no Redis, so no shared load, quotas or stored responses." }
      - alertname: WarmrouteReloadRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: Router a refused a reload. Its log names the key. }
      - { alertname: WarmrouteReloadRefused, eval_time: 20m, exp_alerts: [] }

  - name: workers
    interval: 1m
    input_series:
      - { series: 'warmroute_model_info{model="served"}', values: 1x20 }
      - { series: 'warmroute_model_info{model="empty"}', values: 1x20 }
      - { series: 'warmroute_worker_state{instance="a",model="served",worker="rolled",state="ready"}', values: 1x20 }
      - { series: 'warmroute_worker_state{instance="a",model="served",worker="rolled",state="mismatch"}', values: 0x20 }
      - { series: 'warmroute_worker_state{instance="b",model="served",worker="rolled",state="mismatch"}', values: 1x20 }
      - { series: 'warmroute_worker_state{instance="a",model="served",worker="odd",state="mismatch"}', values: 1x20 }
      - { series: 'warmroute_worker_state{instance="a",model="served",worker="dead",state="down"}', values: 1x20 }
      - { series: 'warmroute_worker_state{instance="a",model="served",worker="dead",state="ready"}', values: 0x20 }
      - { series: 'warmroute_worker_state{instance="a",model="served",worker="drained",state="draining"}', values: 1x20 }
      - { series: 'warmroute_worker_events_connected{instance="a",model="served",worker="rolled"}', values: 0x20 }
      - { series: 'warmroute_worker_events_connected{instance="a",model="served",worker="dead"}', values: 0x20 }
      - { series: 'warmroute_worker_event_unrepaired_gaps_total{model="served",worker="lossy"}', values: 0+1x20 }
      - { series: 'warmroute_worker_event_unrepaired_gaps_total{model="served",worker="rolled"}', values: 0 1x20 }
    alert_rule_test:
      - alertname: WarmrouteNoReadyWorker
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, model: empty }
            exp_annotations: { summary: No worker can serve empty. /admin/workers says why. }
      - alertname: WarmrouteWorkerDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, model: served, worker: dead }
            exp_annotations: { summary: Worker dead gets no traffic. /admin/workers says why. }
      - alertname: WarmrouteWorkerMismatch
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, model: served, worker: odd }
            exp_annotations: { summary: Worker odd renders unlike every router. Run warmroute doctor. }
      - alertname: WarmrouteNoKvEvents
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, model: served, worker: rolled }
            exp_annotations: { summary: "No KV events arrive from rolled, so it is routed by history alone." }
      - alertname: WarmrouteKvEventsLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, model: served, worker: lossy }
            exp_annotations: { summary: KV events from lossy keep being lost beyond replay. }

  - name: traffic
    interval: 1m
    input_series:
      - { series: 'warmroute_requests_total{model="bad",status="200",outcome="ok"}', values: 0+95x30 }
      - { series: 'warmroute_requests_total{model="bad",status="200",outcome="worker_failed"}', values: 0+5x30 }
      - { series: 'warmroute_requests_total{model="good",status="400",outcome="invalid"}', values: 0+99x30 }
      - { series: 'warmroute_requests_total{model="good",status="503",outcome="unavailable"}', values: 0+1x30 }
      - { series: 'warmroute_queue_time_seconds_bucket{model="bad",le="10.0"}', values: 0+80x30 }
      - { series: 'warmroute_queue_time_seconds_bucket{model="bad",le="25.0"}', values: 0+100x30 }
      - { series: 'warmroute_queue_time_seconds_bucket{model="bad",le="+Inf"}', values: 0+100x30 }
      - { series: 'warmroute_queue_time_seconds_bucket{model="good",le="10.0"}', values: 0+95x30 }
      - { series: 'warmroute_queue_time_seconds_bucket{model="good",le="25.0"}', values: 0+100x30 }
      - { series: 'warmroute_queue_time_seconds_bucket{model="good",le="+Inf"}', values: 0+100x30 }
      - { series: 'warmroute_prompt_tokens_total{model="bad"}', values: 0+100x30 }
      - { series: 'warmroute_prompt_tokens_total{model="good"}', values: 0+100x30 }
      - { series: 'warmroute_mispredicted_tokens_total{model="bad",direction="over"}', values: 0+6x30 }
      - { series: 'warmroute_mispredicted_tokens_total{model="bad",direction="under"}', values: 0+6x30 }
      - { series: 'warmroute_mispredicted_tokens_total{model="good",direction="over"}', values: 0+6x30 }
      - { series: 'warmroute_missed_tokens_total{model="bad",cause="evicted"}', values: 0+30x30 }
      - { series: 'warmroute_missed_tokens_total{model="good",cause="evicted"}', values: 0+10x30 }
      - { series: 'warmroute_missed_tokens_total{model="good",cause="new"}', values: 0+90x30 }
      - { series: 'warmroute_kv_moves_total{model="bad",kind="pull"}', values: 0+10x30 }
      - { series: 'warmroute_kv_moves_total{model="good",kind="pull"}', values: 0+10x30 }
      - { series: 'warmroute_failed_kv_moves_total{model="bad"}', values: 0+3x30 }
      - { series: 'warmroute_failed_kv_moves_total{model="good"}', values: 0+1x30 }
      - { series: 'warmroute_conversation_cache_step_backs_total{instance="bad"}', values: 0 1x30 }
      - { series: 'warmroute_conversation_cache_step_backs_total{instance="good"}', values: 0x30 }
      - { series: 'warmroute_database_up{instance="bad"}', values: 1 0x30 }
      - { series: 'warmroute_database_up{instance="good"}', values: 1x30 }
      - { series: 'warmroute_usage_dropped_requests_total{instance="bad"}', values: 0+1x30 }
      - { series: 'warmroute_usage_dropped_requests_total{instance="good"}', values: 0x30 }
      - { series: 'warmroute_engine_step_backs_total{model="bad"}', values: 0 1x30 }
      - { series: 'warmroute_engine_step_backs_total{model="good"}', values: 0x30 }
    alert_rule_test:
      - alertname: WarmrouteRequestsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, model: bad }
            exp_annotations: { summary: Over 2% of requests for bad fail. }
      - alertname: WarmrouteLongQueue
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad }
            exp_annotations: { summary: One request in ten for bad waits over 10 s. The fleet is too small. }
      - alertname: WarmroutePredictionsOff
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad }
            exp_annotations: { summary: The index of bad is wrong about over 10% of prompt tokens. }
      - alertname: WarmrouteCacheThrashing
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad }
            exp_annotations: { summary: Over 20% of prompt tokens for bad were evicted before their next turn. }
      - alertname: WarmrouteFastEngineDropped
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad }
            exp_annotations: { summary: "A fast engine differed from the reference on bad, and is no longer used." }
      - alertname: WarmrouteKvMovesFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad }
            exp_annotations: { summary: "Over 20% of KV moves for bad fail, so their prompts are computed again." }
      - alertname: WarmrouteDatabaseDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "Router bad has no database, so usage waits and revocations do not reach it." }
      - alertname: WarmrouteUsageLost
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "Router bad has dropped usage that it could not write." }
      - alertname: WarmrouteConversationCacheWrong
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: The conversation cache of router bad differed from a plain rendering. }
