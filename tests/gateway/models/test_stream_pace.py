from warmroute.gateway.models.stream_pace import StreamPace
from warmroute.settings import ModelSettings


def tokens_per_event(pace, url, streams=True, **settings):
    return pace.tokens_per_event(url, ModelSettings(model="m", **settings), streams=streams)


def test_an_event_holds_no_more_text_than_the_interval():
    pace = StreamPace()
    for url, token_s in {"fast": 0.0, "usual": 0.007, "slow": 0.02, "cpu": 0.08}.items():
        pace.observe(url, 101, 100 * token_s)
    pace.observe("brief", 3, 0.0)
    urls = ("fast", "usual", "slow", "cpu", "brief", "new")
    assert [tokens_per_event(pace, url) for url in urls] == [8, 4, 1, 1, 1, 1]
    assert [tokens_per_event(pace, url, streams=False) for url in urls] == [128, 128, 128, 37, 1, 1]
    assert tokens_per_event(pace, "cpu", streams=False, stall_timeout_s=3) == 3
    assert tokens_per_event(pace, "fast", streams=False, stream_interval_ms=0) == 1


def test_a_slowdown_counts_at_once_and_a_speed_up_by_degrees():
    pace, seen = StreamPace(), []
    for token_s in (0.005, 0.04, *[0.005] * 12):
        pace.observe("worker", 101, 100 * token_s)
        seen.append(tokens_per_event(pace, "worker", stream_interval_ms=31))
    assert seen[:3] == [6, 1, 1] and seen[-1] == 5
