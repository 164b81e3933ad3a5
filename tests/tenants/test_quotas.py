import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmroute.errors import Fault, RequestError
from warmroute.settings import ServerSettings, Settings, TenantSettings
from warmroute.tenants.access import Tenant
from warmroute.tenants.quotas import Quotas, TenantReport

RED = Tenant(name="red")


def limits(**fields):
    tenant = TenantSettings(name="red", keys=["k"], **fields)
    return Settings(server=ServerSettings(), models=[], tenants=[tenant])


def admit(quotas, tenant, prompt_tokens, now):
    """As the gateway does it."""
    ticket = quotas.open(tenant, now)
    try:
        ticket.charge_prompt(prompt_tokens, now)
    except RequestError:
        ticket.settle(0, 0, now)
        raise
    return ticket


def retry_after_s(quotas, prompt_tokens, now):
    with pytest.raises(RequestError) as refusal:
        admit(quotas, RED, prompt_tokens, now)
    assert refusal.value.fault is Fault.RATE_LIMITED
    return refusal.value.retry_after_s


def admits(quotas, prompt_tokens, now):
    try:
        admit(quotas, RED, prompt_tokens, now).settle(prompt_tokens, 0, now)
    except RequestError:
        return False
    return True


def test_the_request_rate_allows_a_burst_and_then_one_at_a_time():
    quotas = Quotas(limits(requests_per_minute=3))
    assert [admits(quotas, 1, 0) for _ in range(4)] == [True, True, True, False]
    assert retry_after_s(quotas, 1, 5) == pytest.approx(15)
    assert [admits(quotas, 1, 20) for _ in range(2)] == [True, False]
    admit(quotas, Tenant(name="blue"), 1, 20)


def test_output_tokens_count_and_a_refusal_does_not():
    quotas = Quotas(limits(tokens_per_minute=600, requests_per_minute=2))
    admit(quotas, RED, 100, 0).settle(100, 400, 0)
    assert retry_after_s(quotas, 200, 0) == pytest.approx(10)
    assert admits(quotas, 100, 0)


def test_a_prompt_above_the_allowance_passes_alone_and_is_paid_off():
    quotas = Quotas(limits(tokens_per_minute=600))
    assert admits(quotas, 1200, 0)
    assert retry_after_s(quotas, 1200, 0) == pytest.approx(60.1)  # refused unread, until one token would fit
    assert retry_after_s(quotas, 1200, 61) == pytest.approx(59)
    assert admits(quotas, 1200, 120)


def test_a_request_that_never_ran_gets_its_prompt_back():
    quotas = Quotas(limits(tokens_per_minute=600))
    admit(quotas, RED, 600, 0).settle(0, 0, 0)
    assert [admits(quotas, 600, 0) for _ in range(2)] == [True, False]


def test_settling_a_ticket_twice_frees_one_place():
    quotas = Quotas(limits(max_concurrency=2))
    first, _ = admit(quotas, RED, 1, 0), admit(quotas, RED, 1, 0)
    first.settle(1, 0, 0)
    first.settle(1, 0, 0)
    admit(quotas, RED, 1, 0)
    assert retry_after_s(quotas, 1, 0) == 1


def test_a_reload_keeps_what_is_used():
    quotas = Quotas(limits(max_concurrency=5))
    ticket = admit(quotas, RED, 1, 0)
    quotas.reconfigure(limits(max_concurrency=1))
    assert not admits(quotas, 1, 0)
    ticket.settle(1, 0, 0)
    assert admits(quotas, 1, 0)


def test_a_peers_open_requests_count_until_it_is_forgotten():
    ours, theirs = Quotas(limits(max_concurrency=1)), Quotas(limits(max_concurrency=1))
    admit(theirs, RED, 1, 0)
    ours.take_in("peer", theirs.report(0), 0)
    assert not admits(ours, 1, 0)
    ours.forget("peer")
    assert admits(ours, 1, 0)


def test_a_late_replica_learns_what_was_used_before_it_came():
    early, late = Quotas(limits(requests_per_minute=2)), Quotas(limits(requests_per_minute=2))
    assert admits(early, 1, 0) and admits(early, 1, 0)
    early.report(0)
    late.take_in("early", early.report(1), 1)
    assert retry_after_s(late, 1, 1) == pytest.approx(29)


def test_use_during_an_outage_is_not_charged_after_it_has_drained():
    ours, theirs = Quotas(limits(requests_per_minute=2)), Quotas(limits(requests_per_minute=2))
    assert all(admits(theirs, 1, minute * 60) for minute in range(30))
    ours.take_in("peer", theirs.report(1800), 1800)
    assert admits(ours, 1, 1800)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 400), st.integers(0, 8)), max_size=60))
def test_three_replicas_that_hear_each_other_decide_as_one_router(arrivals):
    settings = limits(requests_per_minute=15, tokens_per_minute=1920)
    alone, replicas, now = Quotas(settings), [Quotas(settings) for _ in range(3)], 0
    for chosen, prompt_tokens, pause_s in arrivals:
        now += pause_s
        assert admits(replicas[chosen], prompt_tokens, now) == admits(alone, prompt_tokens, now)
        report = replicas[chosen].report(now)
        for other in replicas[:chosen] + replicas[chosen + 1 :]:
            other.take_in(str(chosen), report, now)


def refuses_unread(quotas, now, **request):
    try:
        quotas.open(RED, now, **request).settle(0, 0, now)
    except RequestError:
        return True
    return False


@pytest.mark.parametrize("limit", ["requests_per_minute", "tokens_per_minute", "max_concurrency"])
@pytest.mark.parametrize("counting", [False, True])
def test_a_spent_limit_refuses_before_the_prompt_is_known(limit, counting):
    quotas = Quotas(limits(**{limit: 1}))
    quotas.open(RED, 0).charge_prompt(50, 0)
    assert refuses_unread(quotas, 1, counting=counting)


def test_counting_has_a_rate_of_its_own():
    quotas = Quotas(limits(requests_per_minute=2))
    assert [refuses_unread(quotas, 0, counting=True) for _ in range(3)] == [False, False, True]
    assert [refuses_unread(quotas, 0) for _ in range(3)] == [False, False, True]


def test_the_retry_of_a_refused_prompt_is_not_rendered_until_it_would_fit():
    quotas = Quotas(limits(tokens_per_minute=600, requests_per_minute=2))
    admit(quotas, RED, 400, 0).settle(400, 0, 0)
    ticket = quotas.open(RED, 0, body_bytes=1200)
    with pytest.raises(RequestError):
        ticket.charge_prompt(300, 0)
    ticket.settle(0, 0, 0)
    assert refuses_unread(quotas, 9, body_bytes=1200)
    assert not refuses_unread(quotas, 9, body_bytes=200)  # the refusals left it its second request
    assert not refuses_unread(quotas, 31, body_bytes=1200)


def test_a_refund_does_not_pay_off_other_requests():
    quotas = Quotas(limits(tokens_per_minute=30_000))
    first = admit(quotas, RED, 20_000, 0)
    admit(quotas, RED, 30_000, 40)
    first.settle(0, 0, 41)
    assert retry_after_s(quotas, 20_000, 41) == pytest.approx(39)


@given(st.permutations(range(4)))
def test_refunds_in_any_order_leave_what_others_used(order):
    quotas = Quotas(limits(tokens_per_minute=600))
    tickets = [admit(quotas, RED, 100, 0) for _ in order]
    admit(quotas, RED, 300, 15)
    for position in order:
        tickets[position].settle(0, 0, 15)
    assert retry_after_s(quotas, 600, 15) == pytest.approx(30)


@pytest.mark.parametrize(("reached_tokens", "wait_s"), [(0, 1), (100, 11), (500, 51)])
def test_the_tokens_that_reached_workers_are_charged(reached_tokens, wait_s):
    quotas = Quotas(limits(tokens_per_minute=600))
    ticket = quotas.open(RED, 0)
    ticket.charge_prompt(550, 0)
    ticket.charge_prompt(300, 0)  # as rendered for a fallback model
    ticket.settle(reached_tokens, 10, 0)
    assert retry_after_s(quotas, 600, 0) == pytest.approx(wait_s)


def test_reports_of_the_first_release_are_read():
    quotas = Quotas(limits(requests_per_minute=1))
    quotas.take_in("old", msgspec.convert({"red": [0, [1, 1], [0, 0]]}, dict[str, TenantReport]), 0)
    assert refuses_unread(quotas, 0)
