"""The status page in real Chromium, on real routers."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.support.shared import missing

HOSTILE = """"'><img/src=x/onerror=document.title='owned'><script>document.title='owned'</script>"""
ADMIN_KEY = "<admin>&key"
NOTE_POLICY_VIOLATIONS = "addEventListener('securitypolicyviolation', (e) => { throw Error(e.blockedURI) })"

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
def page(browser):
    """Any test fails if a script throws, or if the page breaks its own content security policy."""
    errors = []
    with browser.new_context() as context:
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
    expect(decision(page, "refused")).to_contain_text("invalid (400)")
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

    worker.kill()
    expect(page.locator("#workers .badge")).to_have_text("down")
    expect(page.locator("#workers .note")).to_have_text(router.workers()[worker.url]["reason"])
    router.kill()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("main")).to_have_class("stale")
    cluster.add_router(**settings, port=router.port, wait=False)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#badges")).to_contain_text("0 of 1 worker ready")


def test_it_says_when_the_admin_routes_are_off(page, cluster):
    router = cluster.add_router("--api-key=client", workers=cluster.workers[:1], wait=False)
    page.goto(router.url)
    expect(page.get_by_role("alert")).to_contain_text("--admin-key")
    expect(page.locator("main")).to_be_hidden()
