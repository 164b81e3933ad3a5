"""The status page in real Chromium, on real routers."""

import csv
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import Cluster, Router, free_port
from tests.support.models import tiny_model
from tests.support.shared import missing

HOSTILE = """"'><img/src=x/onerror=document.title='owned'><script>document.title='owned'</script>"""
ADMIN_KEY = "<admin>&key"
NOTE_POLICY_VIOLATIONS = "addEventListener('securitypolicyviolation', (e) => { throw Error(e.blockedURI) })"
PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}
# Each piece of text whose contrast with what is behind it is below WCAG's 4.5 to 1.
FAINT_TEXT = """() => {
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminanceAfter = (colour) => {
    pixel.fillStyle = colour;
    pixel.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const hasText = (node) => [...node.childNodes].some((each) => each.nodeType === 3 && each.data.trim());
  return [...document.querySelectorAll("body *")].filter((node) => {
    if (!node.checkVisibility() || !(hasText(node) || node.placeholder)) return false;
    const layers = [];
    for (let each = node; each; each = each.parentElement) layers.unshift(getComputedStyle(each));
    const behind = layers.map((layer) => luminanceAfter(layer.backgroundColor)).at(-1);
    const text = luminanceAfter(getComputedStyle(node, node.placeholder ? "::placeholder" : null).color);
    return Math.max(text / behind, behind / text) < 4.5 || layers.some((layer) => layer.opacity < 1);
  }).map((node) => node.outerHTML);
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        missing("chromium is not installed, so the status page was NOT tested")
    with sync_playwright() as playwright:
        # No name resolves, so the browser can reach nothing but the loopback addresses that it is given.
        flags = [
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser, request):
    """Any test fails if a script throws, or if the page breaks its own content security policy."""
    errors = []
    with browser.new_context(**getattr(request, "param", {})) as context:
        page = context.new_page()
        page.add_init_script(NOTE_POLICY_VIOLATIONS)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_workers(2, block_count=1000)
        yield cluster


@pytest.fixture(scope="module")
def router(cluster):
    return cluster.add_router()


@pytest.fixture(scope="module")
def answers(router):
    """Two turns of a conversation, the second again with its first message edited, and a refusal."""
    first, edited = ({"role": "user", "content": "Read this. " * 40 + ending * 30} for ending in ("a ", "b "))
    rest = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on. " * 20}]
    turns = {"first": [first], "second": [first, *rest], "edited": [edited, *rest], "refused": "hi"}
    return {name: chat(router, name, messages) for name, messages in turns.items()}


def chat(router, request_id, messages):
    body = {"model": "sim", "messages": messages, "max_tokens": 2}
    return router.post("/v1/chat/completions", body, {"x-request-id": request_id})


def decision(page, request_id):
    return page.locator("#decisions details").filter(has=page.get_by_title(request_id, exact=True))


def overflow_px(page):
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def test_it_shows_the_workers_the_hit_rate_and_the_causes_of_misses(page, cluster, router, answers):
    loaded = []
    page.on("request", lambda request: loaded.append(request.url))
    response = page.goto(f"{router.url}/status/")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    usages = [answer.json()["usage"] for answer in answers.values() if answer.status == 200]
    cached_tokens = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    hit_rate = f"{cached_tokens / sum(usage['prompt_tokens'] for usage in usages):.0%}"
    expect(page.locator("#hit-rate strong")).to_have_text(hit_rate)
    expect(page.locator("#rate")).to_contain_text("4 requests, 1 error")
    expect(page.locator("#badges > *")).to_have_text(
        ["2 of 2 workers ready", "Simulated workers: no model runs"]
    )
    expect(page.locator("#workers .fill")).to_contain_text(["of 16K tokens"] * 2)
    for kind, is_drawn in {"cached": 1, "new": 1, "changed": 1, "evicted": 0}.items():
        expect(page.locator(f"#causes .bar .{kind}")).to_have_count(is_drawn)
    decision(page, "refused").click()
    reason = router.get("/admin/requests/refused").json()["reason"]
    expect(decision(page, "refused").locator("p.bad")).to_have_text(f"invalid (400): {reason}")
    assert "messages" in reason
    assert all(url.startswith(f"{router.url}/") for url in loaded)
    assert "Read this" not in page.content()


def test_the_keyboard_opens_a_decision_and_the_list_waits(page, cluster, router, answers):
    page.goto(router.url)
    second = decision(page, "second")
    expect(second).to_contain_text("more tokens cached")
    page.get_by_role("button", name="Explain").focus()
    for key in ("Tab", "Tab", "Tab", "Enter"):  # the newest comes first
        page.keyboard.press(key)
    expect(second.locator("tbody tr")).to_have_count(len(cluster.workers))
    chosen, headers = second.locator("tr.chosen > *"), answers["second"].headers
    expect(chosen.nth(0)).to_contain_text(headers["x-warmroute-worker"].removeprefix("http://"))
    expect(chosen.nth(1)).to_have_text(f"{int(headers['x-warmroute-predicted-cached-tokens']):,}")
    expect(page.locator("#hint")).to_contain_text("waits")
    expect(second.locator("summary")).to_be_focused()
    for meaning in ("computing again what it pushes out", "those in its own queue"):
        expect(page.get_by_text(meaning)).to_be_visible()  # with no pointer to hover


def test_a_request_is_found_by_its_id(page, router, answers):
    page.goto(router.url)
    for request_id, wanted in (("edited", "changed at messages[0]"), (HOSTILE, "No recent request")):
        page.get_by_label("Request id").fill(request_id)
        page.keyboard.press("Enter")
        expect(page.locator("#found")).to_contain_text(wanted)


def test_every_string_from_the_router_stays_text_and_fits_a_phone(page, router, answers):
    def poisoned(value):
        if isinstance(value, dict):
            return {name: poisoned(each) for name, each in value.items()}
        if isinstance(value, list):
            return [poisoned(each) for each in value]
        return HOSTILE * 3 if isinstance(value, str) else value

    status = router.get("/admin/status").json()
    status["models"][0]["workers"][0] |= {"warnings": [""], "simulated": False}
    status["recent"][1] |= {"failures": [{"worker": "", "reason": ""}], "repairs": {HOSTILE: 1}}
    page.route("**/admin/status", lambda route: route.fulfill(json=poisoned(status)))
    page.goto(router.url)
    page.locator("summary").nth(1).click()
    expect(page.locator(".explanation")).to_contain_text(f"failed: {HOSTILE}")
    expect(page.locator("#workers .note")).to_contain_text([HOSTILE] * 3)
    assert (page.locator("main img, main script").count(), page.title()) == (0, "warmroute")
    for width_px in (320, 700, 1100):
        page.set_viewport_size({"width": width_px, "height": 700})
        assert overflow_px(page) <= 0


def test_it_follows_the_colour_scheme(page, router):
    page.goto(router.url)
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate("(s => [s.backgroundColor, s.color])(getComputedStyle(document.body))")
        brightness[scheme] = [int(colour.removeprefix("rgb(").partition(",")[0]) for colour in colours]
    assert brightness["light"][0] > 200 > 60 > brightness["light"][1]
    assert brightness["dark"][1] > 200 > 60 > brightness["dark"][0]


def test_it_asks_for_the_key_and_follows_the_loss_of_a_worker_and_of_the_router(page, cluster):
    render = {"served_model_name": HOSTILE}
    settings = {"workers": [cluster.add_worker(render=render)], "render": render, "admin_key": ADMIN_KEY}
    router, [worker] = cluster.add_router(**settings), settings["workers"]
    page.goto(router.url)
    for key, wanted in (("wrong", "refused that key"), (ADMIN_KEY, "No requests yet")):
        expect(page.get_by_label("Admin key")).to_be_focused()
        expect(page.locator("main")).to_be_hidden()
        page.keyboard.type(f"{key}\n")
        expect(page.get_by_text(wanted)).to_be_visible()
    page.reload()
    expect(page.locator("#workers b")).to_have_text(HOSTILE)
    router.post("/v1/completions", {"prompt": "Hello.", "max_tokens": 1}, {"x-request-id": "old"})
    decision(page, "old").click()  # which holds the list

    worker.kill()
    expect(page.locator("#workers .badge")).to_have_text("down")
    expect(page.locator("#workers .note")).to_have_text(router.workers()[worker.url]["reason"])
    expect(page.locator("#workers .fill")).to_have_text("unknown")
    page.set_viewport_size({"width": 800, "height": 300})
    page.locator(".explanation dl").scroll_into_view_if_needed()
    router.kill()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("main")).to_have_class("stale")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") > 300 and page.evaluate(FAINT_TEXT) == []
    cluster.add_router(**settings, port=router.port, wait=False)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#badges")).to_contain_text("0 of 1 worker ready")
    expect(page.locator("#decisions")).to_have_text("No requests yet.")


def test_it_says_when_the_admin_routes_are_off(page, cluster):
    router = cluster.add_router("--api-key=client", workers=cluster.workers[:1], wait=False)
    page.goto(router.url)
    expect(page.get_by_role("alert")).to_contain_text("--admin-key")
    expect(page.locator("main")).to_be_hidden()


def show_instead(page, router, status):
    page.route("**/admin/status", lambda route: route.fulfill(json=status))
    page.goto(router.url)


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_a_tap_opens_the_row_that_was_aimed_at(page, router, answers):
    status = router.get("/admin/status").json()
    show_instead(page, router, status)
    row = decision(page, "second")
    row.evaluate("(row) => row.scrollIntoView({block: 'center'})")
    expect(page.locator("#hint")).to_contain_text("waits")
    box = row.bounding_box()
    status["recent"].insert(0, status["recent"][0] | {"id": "late", "started_unix_s": status["now_unix_s"]})
    expect(page.get_by_role("button", name="Show newer")).to_be_visible()
    page.touchscreen.tap(box["x"] + 50, box["y"] + box["height"] / 2)
    expect(page.locator("details[open] .id")).to_have_text("second")
    page.get_by_role("button", name="Show newer").tap()
    expect(page.locator("#decisions .id").first).to_have_text("late")


def test_the_stated_reason_is_the_term_that_decided(page, router, answers):
    status = router.get("/admin/status").json()
    record = next(record for record in status["recent"] if record["id"] == "second")
    terms = ("wait", "prefill", "delay", "decode", "eviction", "crowding")
    even = {f"{term}_s": 0.1 for term in terms} | {"total_s": 0.6, "cached_tokens": 0, "rank": None}
    chosen, far = even | {"worker": record["worker"]}, even | {"worker": "far", "wait_s": 9, "total_s": 9.5}
    rivals = {term: even | {"worker": "rival", f"{term}_s": 0.2, "total_s": 0.7} for term in terms}
    rivals["had no room"] = even | {"worker": "rival", "wait_s": 0, "total_s": 0.5}
    status["recent"] = [
        record | {"id": name, "costs": [far, rival, chosen]} for name, rival in rivals.items()
    ]
    show_instead(page, router, status)
    expect(page.locator("#decisions .why")).to_contain_text(
        [*(f"{term.title()}:" for term in terms), "had no room"]
    )


def test_workers_in_trouble_come_first(page, router):
    status = router.get("/admin/status").json()
    worker, states = status["models"][0]["workers"][0], {7: "draining", 12: "down"}
    status["models"][0]["workers"] = [
        worker | {"url": f"http://gpu{number}", "state": states.get(number, "ready")} for number in range(16)
    ]
    show_instead(page, router, status)
    expect(page.locator("#workers .badge")).to_have_text(["down", "draining", *["ready"] * 14])


def test_without_a_database_the_other_views_say_how_to_get_one(page, router):
    page.goto(f"{router.url}/status#keys")
    expect(page.get_by_text("--database accounts.db")).to_be_visible()


@pytest.fixture(scope="module")
def keyed_router(cluster):
    price = '{"input": 1e6, "cached": 0, "output": 0}'  # a computed token costs 1
    flags = ["--database", cluster.folder / "accounts.db", "--price", price]
    return cluster.add_router(*flags, workers=cluster.workers[:1], admin_key=ADMIN_KEY)


def sign_in(page, router, view):
    page.goto(f"{router.url}/status#{view}")
    page.get_by_label("Admin key").fill(ADMIN_KEY)
    page.keyboard.press("Enter")


def fill_in(page, button, **fields):
    page.get_by_role("button", name=button).click()
    for name, value in fields.items():
        page.locator(f"dialog[open] [name={name}]").fill(value)
    page.locator("dialog[open] [type=submit]").click()


def assert_readable_at_every_width(page):
    for scheme, width_px in (("dark", 320), ("dark", 900), ("light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width_px, "height": 700})
        assert (overflow_px(page) <= 0, page.evaluate(FAINT_TEXT)) == (True, [])
    assert (page.locator("main img, main script").count(), page.title()) == (0, "warmroute")


def test_an_operator_hands_out_a_key_reads_its_usage_and_revokes_it(page, keyed_router):
    router, name = keyed_router, f"={HOSTILE}"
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


def test_it_shows_upstream_endpoints_and_fallbacks(page, cluster, tmp_path):
    (file := tmp_path / "warmroute.toml").write_text(f"""
        [[models]]
        served_model_name = "gone"
        upstream = ["http://127.0.0.1:{free_port()}/v1"]
        fallback = ["spare"]
        [[models]]
        served_model_name = "spare"
        upstream = ["{cluster.workers[0].url}/v1"]
        upstream_model = "sim"
    """)
    port = free_port()
    router = Router(port, cluster.run("serve", "--config", file, f"--port={port}"))
    router.process.wait_until(lambda: router.get("/health").status == 200)
    body = {"model": "gone", "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1}
    assert router.post("/v1/chat/completions", body, {"x-request-id": "moved"}).status == 200
    page.goto(router.url)
    expect(page.locator("#workers .model > p")).to_contain_text(["falls back to spare", "upstream, as sim"])
    expect(page.locator("#badges")).to_contain_text("of 2 upstream endpoints ready")
    decision(page, "moved").click()
    expect(decision(page, "moved")).to_contain_text(re.compile("fell back to spare.*gone could not answer"))


def test_it_tells_tiers_and_prefill_workers_apart(page, tmp_path):
    with Cluster(tiny_model(tmp_path)) as cluster:
        prefill = cluster.add_worker(role="prefill")
        decode = cluster.add_worker(role="decode", cpu_tier_bytes=2**24)
        router = cluster.add_router(
            "--prefill-worker", prefill.url, "--prefill-split=always", workers=[decode]
        )
        router.wait_for([prefill])
        answer = chat(router, "split", [{"role": "user", "content": "Read this. " * 100}])
        assert answer.headers["x-warmroute-kv-source"] == prefill.url
        page.goto(router.url)
        expect(page.locator("#workers .address .badge")).to_have_text(["decode", "prefill"])
        expect(page.locator("#workers .fill").first).to_contain_text(re.compile("GPU .*Host "))
        expect(page.locator("#causes")).to_contain_text("1 prompt went to a prefill worker")
        decision(page, "split").click()
        expect(page.locator(".why .badge")).to_have_text("split")
        expect(page.locator("tr.chosen")).to_contain_text(f"prefilled on 127.0.0.1:{prefill.port}")
        expect(page.locator(".explanation dl")).to_contain_text(f"Prefilled on127.0.0.1:{prefill.port}")
