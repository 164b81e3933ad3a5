from warmroute.gateway.models.stream_pace import StreamPace


def test_an_event_holds_no_more_text_than_the_interval():
    pace = StreamPace()
    for url, token_s in {"fast": 0.0, "usual": 0.007, "slow": 0.02, "cpu": 0.08}.items():
        pace.observe(url, 101, 100 * token_s)
    pace.observe("brief", 3, 0.0)
    urls = ("fast", "usual", "slow", "cpu", "brief", "new")
    assert [pace.tokens_per_event(url, 0.03) for url in urls] == [8, 4, 1, 1, 1, 1]


def test_a_slowdown_counts_at_once_and_a_speed_up_by_degrees():
    pace, seen = StreamPace(), []
    for token_s in (0.005, 0.04, *[0.005] * 12):
        pace.observe("worker", 101, 100 * token_s)
        seen.append(pace.tokens_per_event("worker", 0.031))
    assert seen[:3] == [6, 1, 1] and seen[-1] == 5
