"""What a replay's figures count."""

import pytest

from warmroute_workers.replay.summary import Timing, TokenGaps, summarize_window


def test_a_starved_request_counts_in_a_window_though_it_ends_long_after():
    answered = [Timing(100, 50, 10, 0.5, 1.0, sent_at) for sent_at in range(200)]
    starved = Timing(100, 0, 10, 999.0, 1000.0, 0.0)
    summary = summarize_window([*answered, starved], 50.0, 150.0, refusals=0)
    assert (summary.requests, summary.output_tokens_per_s, summary.hit_rate) == (100, 10, 0.5)
    assert (summary.e2e_mean_s, summary.ttft_max_s) == (2.0, 150.0)


def test_gaps_are_counted_by_token():
    gaps = TokenGaps()
    assert gaps.percentile_s(0.99) is None
    gaps.add(0.01, 980)
    gaps.add(0.2, 20)
    assert [gaps.percentile_s(share) for share in (0.9, 0.99)] == pytest.approx([0.01, 0.2], rel=0.02)
