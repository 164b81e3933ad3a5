"""The status page's Keys and Usage in real Chromium, while others change things."""

import contextlib
import csv
import re
import sqlite3
import time

import pytest
from playwright.sync_api import expect

from tests.support.browser import ADMIN_KEY, HOSTILE, assert_readable_at_every_width
from tests.support.cluster import wait_until
from tests.support.postgres import PostgresServer
from tests.support.redis import RedisServer

PRICE = '--price={"input": 1e6, "cached": 0, "output": 0}'  # a computed token costs 1


@pytest.fixture(scope="module")
def router(cluster):
    return cluster.add_router("--database", cluster.folder / "accounts.db", PRICE, admin_key=ADMIN_KEY)


def sign_in(page, router, view):
    page.goto(f"{router.url}/status#{view}")
    page.get_by_label("Admin key").fill(ADMIN_KEY)
    page.keyboard.press("Enter")


def field(page, name):
    return page.locator(f"dialog[open] [name={name}]")


def submit(page, **fields):
    for name, value in fields.items():
        field(page, name).fill(value)
    page.locator("dialog[open] [type=submit]").click()


def fill_in(page, button, **fields):
    page.get_by_role("button", name=button).click()
    submit(page, **fields)


def await_saving(page):
    expect(page.locator("dialog[open]")).to_have_count(0)


def admin(router, method, path, body=None):
    answer = router.request(method, f"/admin/{path}", body, router.admin_headers)
    assert answer.status == 200, answer.body
    return answer.json()


def new_key(router, tenant, expires_at=None, **limits):
    admin(router, "PUT", f"tenants/{tenant}", limits)
    return admin(
        router, "POST", "keys", {"tenant": tenant, "name": f"{tenant}-key", "expires_at": expires_at}
    )


def spend(router, key, request_count=1):
    for _ in range(request_count):
        answer = router.post(
            "/v1/completions", {"prompt": [9] * 10, "max_tokens": 1}, {"x-api-key": key["key"]}
        )
        assert answer.status == 200, answer.body


def row(page, table, text):
    return page.locator(f"#{table}-rows tbody tr").filter(has_text=text)


def test_an_operator_hands_out_a_key_reads_its_usage_and_revokes_it(page, router):
    name = f"={HOSTILE}"
    sign_in(page, router, "keys")
    fill_in(page, "New tenant", name="two words")
    expect(page.get_by_role("alert")).to_contain_text("letters, digits")
    page.get_by_role("button", name="Cancel").click()
    fill_in(page, "New tenant", name="search", budget="5000", max_concurrency="4")
    fill_in(page, "New key", name=name)
    expect(page.get_by_label("Copy the key for search")).to_have_value(re.compile("^wr-"))
    headers = {"x-api-key": page.locator("#issued-key").input_value()}
    assert_readable_at_every_width(page)

    rest = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on. " * 20}]
    for ending in ("a ", "b "):
        messages = [{"role": "user", "content": "Count this. " * 40 + ending * 30}, *rest]
        assert (
            router.post("/v1/chat/completions", {"messages": messages, "max_tokens": 2}, headers).status
            == 200
        )
    [used] = router.get("/v1/usage", headers).json()
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#total-cost strong")).to_have_text(f"{used['cost']:,.2f}")
    expect(page.locator("#total-misses strong")).to_have_text(f"{used['missed_changed_tokens']:,.2f}")
    expect(page.locator("#misses th")).to_have_text(["Changed"])
    expect(page.locator("#chart .column")).to_have_count(30)
    expect(page.locator(".readout")).to_contain_text("Output 4")
    page.locator(".plot").press("ArrowLeft")
    expect(page.locator(".readout")).to_contain_text("Output 0")
    page.get_by_role("button", name="search", exact=True).click()
    expect(page.locator("#usage-rows tbody th")).to_contain_text(name)
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    with download.value.path().open(encoding="utf-8-sig") as file:
        assert [(row["key"], float(row["cost"])) for row in csv.DictReader(file)] == [
            (f"'{name}", used["cost"])
        ]
    assert_readable_at_every_width(page)
    page.get_by_role("link", name="Overview").click()
    page.locator("#decisions summary").first.click()
    expect(page.locator(".costs")).to_be_visible()
    assert_readable_at_every_width(page)

    page.get_by_role("link", name="Keys").click()
    page.get_by_role("button", name="Done").click()
    expect(page.locator("#issued")).to_be_hidden()
    fill_in(page, "Edit search", budget="1")
    expect(page.locator("#tenant-rows")).to_contain_text(
        re.compile("4 at once.* of 1.00 this month.*refused until")
    )
    page.get_by_role("button", name="Expiry =").click()
    page.locator("dialog[open] select").select_option("Now")
    page.get_by_role("button", name="Set expiry").click()
    expect(page.locator("#key-rows .badge")).to_have_text("expired")
    fill_in(page, "Revoke =")
    expect(page.locator("#key-rows .badge")).to_have_text("revoked")
    assert b"revoked" in router.get("/v1/models", headers).body
    fill_in(page, "Delete search")
    expect(page.locator("#audit-rows tbody th").first).to_contain_text("Tenant deleted")


@pytest.fixture(scope="module", params=["one router on SQLite", "two replicas on PostgreSQL"])
def routers(request, cluster, router):
    """The router that the page is on, and the one through which others make changes."""
    if "SQLite" in request.param:
        yield router, router
        return
    with PostgresServer() as postgres, RedisServer() as redis:
        flags = ["--database", postgres.new_database(), "--redis", redis.url, PRICE]
        pair = [cluster.add_router(*flags, admin_key=ADMIN_KEY) for _ in range(2)]
        yield pair
        for each in pair:
            each.kill()


def test_the_tables_follow_expiry_spending_and_requests(page, routers):
    ours, theirs = routers
    key = new_key(theirs, "live", budget=250)
    sign_in(page, ours, "keys")
    expect(row(page, "key", "live-key").locator(".badge")).to_have_text("active")
    expect(page.locator("#badges")).to_contain_text("Simulated" if ours is theirs else "1 other replica")
    spend(theirs, key, 20)
    page.get_by_role("link", name="Usage").click()
    requests = row(page, "usage", "live").locator("[data-label=Requests]")
    expect(requests).to_have_text("20")
    spend(theirs, key, 5)
    expect(requests).to_have_text("25")
    expect(page.locator("#scope")).to_contain_text("All tenants, as of")

    page.get_by_role("link", name="Keys").click()
    expect(row(page, "tenant", "live")).to_contain_text("refused until")
    admin(theirs, "PATCH", f"keys/{key['id']}", {"expires_at": time.time() + 1})
    admin(theirs, "PATCH", "tenants/live", {"budget": 900})
    expect(row(page, "key", "live-key").locator(".badge")).to_have_text("expired")
    expect(row(page, "tenant", "live")).to_contain_text("250.00 of 900.00")


def test_an_open_dialog_destroys_no_change_of_others(page, routers):
    ours, theirs = routers
    key = new_key(theirs, "shared", budget=10, max_concurrency=3)
    sign_in(page, ours, "keys")
    page.get_by_role("button", name="Edit shared").click()
    admin(theirs, "PATCH", "tenants/shared", {"budget": 50})
    field(page, "priority").select_option("low")
    submit(page, max_concurrency="")
    await_saving(page)
    wanted = {"budget": 50, "priority": "low", "max_concurrency": None}
    assert admin(theirs, "GET", "tenants/shared").items() >= wanted.items()
    expect(page.get_by_role("button", name="Edit shared")).to_be_focused()
    details = page.locator("#audit-rows [data-label=Details]").first
    expect(details).to_have_text("max concurrency from 3 to none; priority from normal to low")

    page.get_by_role("button", name="New tenant").click()
    admin(theirs, "PUT", "tenants/ml", {"budget": 7})
    submit(page, name="ml")
    expect(page.get_by_role("alert")).to_have_text("A tenant has this name already.")
    assert admin(theirs, "GET", "tenants/ml")["budget"] == 7
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="New tenant")).to_be_focused()

    page.get_by_role("button", name="Edit shared").click()
    admin(theirs, "DELETE", "tenants/shared")
    submit(page)
    expect(page.get_by_role("alert")).to_contain_text("no tenant 'shared'")
    assert "shared" not in [tenant["name"] for tenant in admin(theirs, "GET", "tenants")]
    expect(details).to_have_text(f"revoked keys {key['id']}")


def test_a_new_key_goes_to_the_meant_tenant_and_stays_until_done(page, router):
    for name in ("aardvark", "yak"):
        admin(router, "PUT", f"tenants/{name}", {})
    sign_in(page, router, "keys")
    for wanted, typed in (("", ""), ("yak", "YA")):
        page.get_by_label("Filter").fill(typed)
        page.get_by_role("button", name="New key").click()
        expect(field(page, "tenant")).to_have_value(wanted)
        submit(page) if wanted else page.keyboard.press("Escape")
    expect(page.get_by_label("Copy the key for yak")).to_be_focused()
    secret = page.locator("#issued-key").input_value()
    page.get_by_label("Filter").clear()
    fill_in(page, "New tenant", name="zebra")
    fill_in(page, "New key")
    expect(page.get_by_label("Copy the key for zebra")).to_be_visible()
    page.get_by_role("button", name="Done").click()

    page.route("**/admin/status", lambda route: route.abort(), times=1)
    expect(page.locator("#problem")).to_be_visible()
    expect(page.locator("#problem")).to_be_hidden()
    for view in ("Usage", "Keys"):
        page.get_by_role("link", name=view).click()
    page.reload()
    expect(page.get_by_label("Copy the key for yak")).to_have_value(secret)
    page.get_by_role("button", name="Done").click()
    expect(page.get_by_role("button", name="New key")).to_be_focused()
    assert secret not in page.evaluate("JSON.stringify(sessionStorage)")

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Admin key")).to_be_focused()
    assert "zebra" not in page.content() and "admin" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_the_expiry_dialog_starts_from_the_present_value(page, router):
    def expiry(tenant):
        return admin(router, "GET", f"keys?tenant={tenant}")[0]["expires_at"]

    sign_in(page, router, "keys")
    for tenant, expires_at in (("lasting", None), ("lapsed", "2020-01-02T03:04:05Z")):
        new_key(router, tenant, expires_at)
        page.get_by_role("button", name=f"Expiry {tenant}-key").click()
        expect(field(page, "time")).to_have_value((expires_at or "").rstrip("Z"))
        submit(page)
        await_saving(page)
        assert expiry(tenant) == expires_at
    fill_in(page, "Expiry lasting-key", time="2040-05-06T07:08")
    page.get_by_role("button", name="Expiry lapsed-key").click()
    field(page, "days").select_option("Never")
    submit(page)
    expect(page.locator("#audit-rows tbody tr").first).to_contain_text("never expires")
    assert (expiry("lasting"), expiry("lapsed")) == ("2040-05-06T07:08:00Z", None)


def test_a_change_that_is_on_its_way_cannot_be_cancelled(page, router):
    key, held = new_key(router, "slow"), []
    page.route("**/admin/keys/*", lambda route: held.append(route))
    sign_in(page, router, "keys")
    fill_in(page, "Revoke slow-key")
    expect(page.get_by_role("button", name="Cancel")).to_be_disabled()
    for _ in range(3):
        page.keyboard.press("Escape")
    expect(page.locator("dialog[open] h2")).to_contain_text(key["id"])
    held[0].continue_()
    expect(row(page, "key", "slow-key").locator(".badge")).to_have_text("revoked")
    expect(page.get_by_role("region", name="Keys")).to_be_focused()  # since its button has gone


def test_a_typed_number_is_read_as_meant_or_refused(page, router):
    admin(router, "PUT", "tenants/typed", {})
    sign_in(page, router, "keys")
    page.get_by_role("button", name="Edit typed").click()
    for budget, rate, message in (
        ("1,250", "", "two ways"),
        ("1.250,5", "", "a number"),
        ("1", "1.000", "whole"),
    ):
        submit(page, budget=budget, tokens_per_minute=rate)
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.keyboard.press("Escape")
    for budget, rate, wanted in (("12,50", "10,000", (12.5, 10_000)), ("1,250.5", " 2 000", (1250.5, 2000))):
        fill_in(page, "Edit typed", budget=budget, tokens_per_minute=rate)
        await_saving(page)
        tenant = admin(router, "GET", "tenants/typed")
        assert (tenant["budget"], tenant["tokens_per_minute"]) == wanted


def test_every_entry_of_the_audit_trail_can_be_reached(page, router):
    for budget in range(25):
        admin(router, "PUT", "tenants/busy", {"budget": budget})
    wanted = [entry["subject"] for entry in admin(router, "GET", "audit?limit=1000")]
    sign_in(page, router, "keys")
    for first in range(0, len(wanted), 20):
        if first:
            page.get_by_role("button", name="Older").click()
        expect(page.locator("#audit-rows th small")).to_have_text(wanted[first : first + 20])
    expect(page.get_by_role("button", name="Older")).to_be_disabled()


def test_the_choice_of_tenant_and_period_is_forgiving_and_lasts(page, router):
    for name, request_count in (("Blue-team", 1), ("red-team", 2)):
        spend(router, new_key(router, name), request_count)
    sign_in(page, router, "usage")
    only, scope = page.get_by_label("Only tenant"), page.locator("#scope")
    expect(page.locator("#tenant-names [value=Blue-team]")).to_have_count(1)
    page.locator("[name=period]").select_option("7")
    for typed, message in (("nobody", "No tenant has"), ("team", "Blue-team, red-team")):
        only.fill(typed)
        expect(page.get_by_role("alert")).to_contain_text(message)
    only.fill("blue")
    expect(scope).to_contain_text("Tenant Blue-team")
    page.get_by_role("link", name="Keys").click()
    for go in (page.go_back, page.reload):
        go()
        expect(page.locator("#usage-rows tbody th")).to_have_text(["Blue-team"])
        expect(page.locator("#chart .column")).to_have_count(7)
        expect(only).to_have_value("blue")
    only.press("Escape")  # which clears it as its x does, with no change event
    expect(scope).to_contain_text("All tenants")
    expect(row(page, "usage", "-team")).to_have_count(2)
    page.go_back()
    expect(scope).to_contain_text("Tenant Blue-team")


def test_a_chart_of_years_has_all_their_usage(page, cluster, router):
    spend(router, new_key(router, "old"), 3)
    wait_until(lambda: admin(router, "GET", "usage?tenant=old"))
    with contextlib.closing(sqlite3.connect(cluster.folder / "accounts.db")) as database, database:
        database.execute("UPDATE tenant_usage SET day = '2020-03-04' WHERE tenant = 'old'")
    sign_in(page, router, "usage?period=&from=2020-01-01&measure=requests&tenant=old")
    for last, title, column in (
        ("2020-12-31", "By week", "week of 2020-03-02"),
        ("2023-12-31", "By month", "2020-03"),
    ):
        page.locator("[name=to]").fill(last)
        expect(page.locator("#chart-title")).to_have_text(title)
        expect(page.locator(".readout")).to_have_text(f"{column}Requests 3")
    expect(page.locator("#chart .column")).to_have_count(48)


def test_a_viewer_sees_who_did_what_and_is_offered_no_change(page, cluster):
    flags = "--database", cluster.folder / "viewed.db", "--viewer-key=viewer"
    router = cluster.add_router(*flags, admin_key=ADMIN_KEY)
    spend(router, new_key(router, "seen"))
    page.goto(f"{router.url}/status#keys")
    page.get_by_label("Admin key").fill("viewer")
    page.keyboard.press("Enter")
    expect(page.locator("#badges")).to_contain_text("read only")
    expect(page.locator("#key-rows")).to_contain_text("seen-key")
    expect(page.locator("#audit-rows tbody tr").first).to_contain_text("admin")
    expect(page.locator("#keys-view button:visible")).to_have_text(["Newer", "Older"])
    assert "false" not in page.locator("#keys-view").inner_text()
    page.goto(f"{router.url}/status#usage")
    expect(page.locator("#usage-view")).to_contain_text("seen")
