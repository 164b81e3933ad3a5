from warmroute.gateway.record import Fallback, Record
from warmroute.gateway.request_log import _logged_fields
from warmroute.gateway.telemetry.metrics import Metrics


def record(**fields):
    served = {"model": "m", "tenant": "t", "prompt_mode": "ids", "worker": "w", "prompt_tokens": 100}
    return Record(
        id="a", route="/v1/messages", started_unix_s=0, **served | {"charged_prompt_tokens": 100} | fields
    )


def counted(*records):
    metrics = Metrics()
    metrics.add_model("m")
    for each in records:
        metrics.observe(each)
    return lambda name, **labels: metrics.registry.get_sample_value(
        f"warmroute_{name}_total", {"model": "m"} | labels
    )


def test_a_cancelled_prompt_is_counted_apart_from_the_hit_rate():
    count = counted(record(outcome="hung_up", charged_prompt_tokens=100), record(prompt_tokens=7))
    assert (count("unfinished_prompt_tokens", tenant="t"), count("prompt_tokens", tenant="t")) == (100, 7)


def test_tiers_moves_and_fallbacks_are_told_apart():
    count = counted(
        record(predicted_cached_tokens=80, tier_tokens={"gpu": 16, "peer": 64}, kv_move="pull"),
        record(
            predicted_cached_tokens=0, kv_move="split", failed_moves=1, fallbacks=[Fallback("first", "down")]
        ),
    )
    assert [count("predicted_tier_tokens", tier=tier) for tier in ("gpu", "cpu", "peer")] == [16, 0, 64]
    assert [count("kv_moves", kind="pull"), count("kv_moves", kind="split"), count("failed_kv_moves")] == [
        1,
        1,
        1,
    ]
    assert (count("fallbacks", model="first"), count("fallbacks")) == (1, 0)


def test_an_upstreams_hit_is_no_misprediction():
    assert counted(record(cached_tokens=64))("mispredicted_tokens", direction="under") == 0


def test_the_log_keeps_the_zeros_that_say_something():
    fields = _logged_fields(record(cached_tokens=0, diverged_at_message=0))
    assert [name for name, value in fields.items() if value == 0] == ["cached_tokens", "diverged_at_message"]
