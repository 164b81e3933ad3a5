"""The status page's overview in real Chromium, on real routers."""

import json
import random
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import ADMIN_KEY, FAINT_TEXT, HOSTILE, PHONE, overflow_px
from tests.support.cluster import Cluster, free_port, wait_until
from tests.support.dialects import DIALECTS, question
from tests.support.models import tiny_model
from tests.support.redis import RedisServer
from tests.support.upstream import chunk, endpoint, refusal, stream


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_workers(2, block_count=1000)
        yield cluster


@pytest.fixture(scope="module")
def router(cluster):
    return cluster.add_router(workers=cluster.workers[:2])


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
    expect(second).to_contain_text("It has this conversation")
    page.get_by_role("button", name="Explain").focus()
    for key in ("Tab", "Tab", "Tab", "Enter"):  # the newest comes first
        page.keyboard.press(key)
    expect(second.locator("tbody tr")).to_have_count(2)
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
    router = cluster.serve("--config", file)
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


def shares(page):
    """The token panel's rows that are not at 0%."""
    rows = page.locator("#causes tr").evaluate_all(
        "(rows) => rows.map((row) => [row.cells[0].textContent, row.cells[2].textContent])"
    )
    return {name: share for name, share in rows if share != "0%"}


def row_of(page, server):
    return page.locator("#workers tbody").filter(has_text=server.url.removeprefix("http://"))


def complete(router, ids, **fields):
    answer = router.post("/v1/completions", {"prompt": list(ids), "max_tokens": 1} | fields)
    assert answer.status == 200, answer.body
    return answer


def distinct_prompts(count, seed):
    chance = random.Random(seed)
    return [chance.choices(range(10, 200), k=640) for _ in range(count)]


def test_the_shown_shares_add_up_to_100_percent_and_to_the_hit_rate(page, router, answers):
    page.goto(router.url)
    page.get_by_role("button", name="Pause").click()
    window, chance = router.get("/admin/status").json()["window"], random.Random(0)
    hits = {"gpu": "Cached", "cpu": "Host memory", "peer": "Peer", "upstream_cached": "Upstream hit"}
    names = [*hits, "new", "changed", "checkpoint", "lost", "upstream_computed", "unreported"]
    for _ in range(40):
        sources = {
            name: int(10 ** chance.uniform(0, 5)) for name in chance.sample(names, chance.randint(1, 9))
        }
        window |= {"token_sources": sources, "prompt_tokens": sum(sources.values())}
        window["cached_tokens"] = sum(sources.get(name, 0) for name in hits)
        window["hit_rate"] = window["cached_tokens"] / window["prompt_tokens"]
        page.evaluate("async (sums) => (await import('./status/summary.js')).showSummary(sums)", window)
        texts = shares(page) | {"tile": page.locator("#hit-rate strong").text_content()}
        points = {name: int(text.replace("<1", "0").rstrip("%")) for name, text in texts.items()}
        assert points.pop("tile") == sum(points.get(name, 0) for name in hits.values())
        assert (sum(points.values()), len(points)) == (100, len(sources))


def test_estimated_hits_are_marked(page, router, answers):
    page.goto(router.url)
    page.get_by_role("button", name="Pause").click()
    window = router.get("/admin/status").json()["window"]
    for tokens in (0, 500):
        window["estimated_prompt_tokens"] = tokens
        page.evaluate("async (sums) => (await import('./status/summary.js')).showSummary(sums)", window)
        for place, mark in (
            ("#hit-rate h2", "estimated"),
            ("#hit-rate strong", "~"),
            ("#causes", "estimates"),
        ):
            assert (mark in page.locator(place).text_content()) == bool(tokens)


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_a_phone_shows_costs_headings_and_whole_reasons(page, router, answers):
    page.goto(router.url)
    decision(page, "second").tap()
    expect(page.locator(".costs tr.chosen td.number")).to_have_count(8)
    cut_off = "(nodes) => nodes.filter((node) => node.scrollWidth > node.clientWidth).length"
    assert (page.locator(".costs, .why").evaluate_all(cut_off), overflow_px(page)) == (0, 0)
    heading = "(cell) => getComputedStyle(cell, '::before').content"
    assert page.locator(".fill").first.evaluate(heading) == '"Cache fill"'
    assert page.locator(".costs td.number").last.evaluate(heading) == '"Crowding"'


def test_a_request_is_found_by_the_id_in_its_reply(page, router, answers):
    page.goto(router.url)
    for dialect in DIALECTS:
        for streams in (False, True):
            name = f"{dialect}-{streams}"
            answer = router.post(*question(dialect, "Hello.", stream=streams), {"x-request-id": name})
            first = json.loads(re.search(rb"{.*", answer.body)[0])
            page.get_by_label("Request id").fill(first.get("message", first.get("response", first))["id"])
            page.keyboard.press("Enter")
            expect(page.locator("#found .id")).to_have_text(name)


def test_upstreams_and_a_model_without_workers_are_told_apart(page, cluster, tmp_path):
    def reply(prompt_tokens, **details):
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 1, "prompt_tokens_details": details}
        return stream(chunk({"role": "assistant", "content": "Hi"}, "stop", usage=usage), "[DONE]")

    def ask(name):
        return router.post(*question("chat", "Hello.", stream=True, model="hosted"), {"x-request-id": name})

    with endpoint() as hosted:
        (file := tmp_path / "warmroute.toml").write_text(f"""
            [[models]]
            model = "{cluster.settings.model}"
            served_model_name = "sim"
            worker = ["{cluster.workers[0].url}"]
            [[models]]
            model = "{cluster.settings.model}"
            served_model_name = "unmanned"
            [[models]]
            served_model_name = "hosted"
            upstream = ["{hosted.url}"]
        """)
        router = cluster.serve("--config", file)
        router.wait_for(cluster.workers[:1])
        page.goto(router.url)
        expect(page.locator("#badges .warn")).to_have_text("1 of 1 worker ready")
        expect(page.locator("#badges .bad")).to_have_text("unmanned has no ready worker")
        expect(page.locator("#workers b")).to_have_text(["unmanned", "sim", "hosted"])

        for _ in range(2):
            complete(router, [77] * 1000, model="sim")
        hosted.replies = [reply(4000, cached_tokens=1000)] * 2 + [reply(20_000)] + [refusal(400, "No.")] * 2
        assert [ask(name).status for name in ("hit", "hit2")] == [200, 200]
        wanted = {"Cached": "10%", "Upstream hit": "20%", "New": "10%", "Upstream miss": "60%"}
        wait_until(lambda: shares(page) == wanted, describe=lambda: str(shares(page)))
        expect(page.locator("#exact strong")).to_have_text("100%")
        assert [ask(name).status for name in ("silent", "no", "no2")] == [200, 400, 400]
    expect(page.locator("#rate")).to_contain_text("7 requests, 2 errors")
    hit_rate = router.metric("warmroute_cached_tokens_total") / router.metric("warmroute_prompt_tokens_total")
    assert page.locator("#hit-rate strong").text_content() == f"{hit_rate:.0%}" == "10%"
    assert shares(page)["Not reported"] == "67%"
    expect(row_of(page, hosted).locator("[data-label=Served]")).to_have_text("3")
    expect(decision(page, "hit").locator(".why")).to_have_text("an upstream serves this model")
    router.kill()


def test_a_cache_is_as_full_as_its_worker_says_and_a_guess_is_marked(page, cluster):
    tier = {"block_count": 101, "kv_token_bytes": 1, "cpu_tier_bytes": 6400, "time_scale": 0.5}
    tiered, eventless = cluster.add_worker(**tier), cluster.add_worker(block_count=601, events=False)
    forgetful = cluster.add_worker(block_count=601, replay_batches=1)
    for prompt in distinct_prompts(3, seed=0):  # before the router starts
        complete(eventless, prompt)
        complete(forgetful, prompt)
    router = cluster.add_router(workers=[tiered, eventless, forgetful])
    page.goto(router.url)
    expect(row_of(page, eventless).locator(".fill")).to_have_text("unknown")
    expect(row_of(page, forgetful).locator(".fill")).to_contain_text("partial")
    host = row_of(page, tiered).locator(".fill small").last
    complete_index = "warmroute_worker_index_complete"
    wait_until(lambda: router.metric(complete_index, worker=tiered.url) == 1)
    assert [router.metric(complete_index, worker=each.url) for each in (eventless, forgetful)] == [0, 0]

    for worker in (eventless, forgetful):
        router.post("/admin/workers/drain", {"url": worker.url})
    prompts = distinct_prompts(9, seed=1)
    for some, fill in ((prompts[:1], 0.1), (prompts[1:], 0.9)):
        for prompt in some:
            complete(router, prompt)
        expect(host).to_have_text(f"Host {fill:.0%} of 6.4K tokens")
        sizes = [
            router.metric(f"warmroute_worker_cpu_tier_{name}", worker=tiered.url)
            for name in ("tokens", "capacity_tokens")
        ]
        assert sizes == [fill * 6400, 6400]

    expect(page.locator("#rate")).to_contain_text("9 requests")
    body = {"prompt": prompts[0], "max_tokens": 900, "ignore_eos": True, "stream": True}
    with router.open("POST", "/v1/completions", body, {"x-request-id": "left"}) as response:
        response.readline()
    expect(decision(page, "left")).to_contain_text("the client hung up")
    assert router.get("/admin/requests/left").json()["tier_tokens"].keys() == {"cpu"}
    assert shares(page) == {"New": "100%"}
    router.kill()


def test_a_host_tier_whose_size_is_not_told_shows_only_what_it_holds(page, router):
    status = router.get("/admin/status").json()
    status["models"][0]["workers"][0]["ranks"][0] |= {
        "cpu_tier_tokens": 640,
        "cpu_tier_capacity_tokens": None,
    }
    show_instead(page, router, status)
    expect(page.locator(".fill").first.locator("small").last).to_have_text("Host 640 tokens")
    expect(page.locator(".fill .cpu")).to_have_count(0)


def test_a_pull_that_brings_nothing_is_shown_as_failed(page, cluster):
    workers = cluster.add_workers(2, peer_pull=True, time_scale=0.2, peer_timeout_s=0.2)
    router, messages = (
        cluster.add_router(workers=workers),
        [{"role": "user", "content": "tell me more " * 1500}],
    )
    home_url = chat(router, "first", messages).headers["x-warmroute-worker"]
    wait_until(lambda: router.workers()[home_url]["ranks"][0]["offloaded_blocks"])
    chat(router, "again", messages)
    chat(router, "alike", [{"role": "user", "content": "tell me more " * 1400 + "and stop " * 50}])
    router.post("/admin/workers/drain", {"url": home_url})
    next(worker for worker in workers if worker.url == home_url).faults(hang=True)
    chat(router, "pulled", messages)
    page.goto(router.url)
    expect(decision(page, "again").locator(".why")).to_contain_text("It has this conversation")
    expect(decision(page, "alike").locator(".why")).to_contain_text("It has the start of this prompt")
    expect(decision(page, "pulled").locator(".why")).to_have_text("Pull failed")
    decision(page, "pulled").click()
    expect(page.locator(".explanation dl")).to_contain_text("Pull failed, from")
    expect(page.locator("#causes")).to_contain_text("1 move of KV failed")
    assert "pulled from" not in page.content() and "pulled KV" not in page.content()
    router.kill()


def test_processes_are_one_replica_and_a_shortlist_says_so(page, cluster):
    worker = cluster.add_worker(ranks=10)
    with RedisServer() as redis:
        router = cluster.add_router("--processes=2", "--redis", redis.url, workers=[worker])
        wait_until(lambda: router.metric("warmroute_replica_peers") == 2)
        wait_until(lambda: chat(router, "wide", [{"role": "user", "content": "Hello."}]).status == 200)
        page.goto(router.url)
        decision(page, "wide").first.click()
        expect(page.locator(".explanation")).to_contain_text(
            f"A shortlist: {len(router.get('/admin/requests/wide').json()['costs'])} of the model's 10 ranks"
        )
        expect(page.locator("#badges > *")).to_have_text(
            ["1 of 1 worker ready", "Simulated workers: no model runs"]
        )
        router.process.terminate()
