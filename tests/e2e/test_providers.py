"""The official SDKs, through the router, on mocks of hosted providers."""

import base64
import http.client
import json
import threading
import time

import pytest

from tests.support.cluster import Cluster, Router, free_port, wait_until
from tests.support.dialects import hear, question
from tests.support.providers import (
    ANSWER,
    CITIES,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    PROVIDERS,
    past_calls,
    replies,
)
from tests.support.sdks import AGENTS, WEATHER, ChatAgent, ResponsesAgent, anthropic_client, openai_client
from tests.support.upstream import USAGE, chunk, endpoint, refusal, stream

CHATS = ("chat", "messages", "responses")
JSON = {"content-type": "application/json"}
TOOLS = [{"type": "function", "function": WEATHER}]
IMAGE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(bytes(1_500_000)).decode()}
CONFIG = """
admin_key = "root"

[[models]]
served_model_name = "azure-by-date"
upstream = ["{url}/deployments/gpt?api-version=2024-10-21"]
upstream_api_key = "azure-secret"

[[models]]
served_model_name = "proxied"
upstream = ["http://localhost:{port}/v1"]

[[models]]
served_model_name = "first"
upstream = ["{url}"]
fallback = ["openai"]

[[tenants]]
name = "a"
keys = ["unused"]

[[tenants]]
name = "b"
keys = ["b"]
"""
every_way = pytest.mark.parametrize(
    ("dialect", "streamed"), [(dialect, streamed) for dialect in CHATS for streamed in (False, True)]
)


class Site(Router):
    """One endpoint plays every provider, by the model's name. It is also the router's HTTP proxy."""

    def __init__(self, cluster, hosted):
        self.hosted, port, file = hosted, free_port(), cluster.folder / "warmroute.toml"
        tables = [
            f'[[models]]\nserved_model_name = "{name}"\nupstream = ["{hosted.url}"]' for name in PROVIDERS
        ]
        file.write_text("\n".join([CONFIG.format(url=hosted.url, port=hosted.server_port), *tables]))
        proxy = {"HTTP_PROXY": hosted.url.removesuffix("/v1"), "NO_PROXY": "example.com, 127.0.0.0/8"}
        super().__init__(
            port, cluster.run("serve", f"--port={port}", "--config", file, environment=proxy), "root"
        )
        self.headers["authorization"] = "Bearer unused"
        self.admin_headers = {"authorization": "Bearer root"}
        self.wait_for([])

    @property
    def sent(self):
        return [request["body"] for request in self.hosted.requests]

    def ask(self, model, dialect="chat", text="Hi", key="unused", **options):
        path, body = question(dialect, text, **{"stream": False, **options})
        return self.post(path, body | {"model": model}, {"authorization": f"Bearer {key}"})

    def record(self, answer):
        return self.get(f"/admin/requests/{answer.headers['x-request-id']}", self.admin_headers).json()

    def reload(self):
        assert self.post("/admin/reload", None, self.admin_headers).status == 200


@pytest.fixture(scope="module")
def running_site():
    with Cluster("unused") as cluster, endpoint() as hosted:
        site = Site(cluster, hosted)
        yield site
        assert "secret" not in site.process.output() and "Traceback" not in site.process.output()


@pytest.fixture
def site(running_site):
    running_site.hosted.reset(lambda body: PROVIDERS.get(body["model"], PROVIDERS["xai"])(body))
    running_site.reload()
    return running_site


def whole(message, finish_reason="stop", usage=USAGE):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    return 200, JSON, json.dumps(chunk({}) | {"choices": [choice], "usage": usage})


def both_forms(message, finish_reason="stop", usage=USAGE):
    """A reply that is streamed or whole, as it is asked for."""
    streamed = stream(chunk(message), chunk({}, finish_reason, usage=usage))
    return lambda body: streamed if body.get("stream") else whole(message, finish_reason, usage)


def repairs(answer):
    return answer.headers["x-warmroute-repairs"] or ""


def run_loop(site, agent_type, models, streamed):
    agent = agent_type(site, models[0], "How is the weather?", stream=streamed, temperature=0.2, top_k=2)
    agent.counts_first = False
    for model, city in zip(models, [*CITIES, None], strict=True):
        agent.common["model"] = model
        turn = agent.turn(max_tokens=16000)
        assert (turn.called(), turn.text) == (([("weather", {"city": city})], "") if city else ([], ANSWER))
        agent.answer(turn, "12 C")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("agent_type", AGENTS)
@pytest.mark.parametrize("name", PROVIDERS)
def test_an_agent_finishes_its_loop_and_the_provider_gets_back_what_it_needs(
    site, name, agent_type, streamed
):
    run_loop(site, agent_type, [name] * 3, streamed)
    last = site.sent[-1]
    assert [len(past_calls(body)) for body in site.sent].count(2) == 1  # by now nothing is refused
    if name == "gemini":
        signatures = [call["extra_content"]["google"]["thought_signature"] for call in past_calls(last)]
        assert signatures == ["signed/0==", "signed/1=="]
    elif name == "openrouter":
        details = [reply["reasoning_details"] for reply in replies(last)]
        assert details == [PROVIDERS[name].details(step) for step in (0, 1)] or (
            agent_type is ChatAgent and streamed
        )
        assert [each[-1]["signature"] for each in details] == ["sig0", "sig1"]
    elif name in ("deepseek", "kimi"):
        assert [reply["reasoning_content"] for reply in replies(last)] == ["Step 0.", "Step 1."]


@pytest.mark.parametrize("agent_type", AGENTS)
@pytest.mark.parametrize("first", PROVIDERS)
def test_the_model_may_change_half_way(site, first, agent_type):
    for number, second in enumerate(PROVIDERS):
        run_loop(site, agent_type, [first, second, first], streamed=number % 2 == 0)


@every_way
@pytest.mark.parametrize("name", PROVIDERS)
def test_reasoning_and_cached_tokens_are_counted_wherever_they_stand(site, name, dialect, streamed):
    answer = site.ask(name, dialect, stream=streamed, max_tokens=32000)
    heard = hear(dialect, answer.body)
    assert (heard.text, heard.usage) == (ANSWER, (PROMPT_TOKENS, OUTPUT_TOKENS))
    assert (site.record(answer)["cached_tokens"], site.record(answer)["completion_tokens"]) == (
        64,
        OUTPUT_TOKENS,
    )


@pytest.mark.parametrize("name", PROVIDERS)
def test_an_interrupted_history_with_a_screenshot_is_repaired(site, name):
    screenshot = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "c" * 46, "name": "weather", "arguments": "{}"},
        {"type": "function_call", "call_id": "cut", "name": "weather", "arguments": '{"a":'},
        {"type": "function_call_output", "call_id": "c" * 46, "output": screenshot},
        {"role": "user", "content": "Stop that."},
        {"type": "function_call_output", "call_id": "cut", "output": "too late"},
        {"role": "developer", "content": "Be calm."},
    ]
    answer = site.ask(name, "responses", items, parallel_tool_calls=False)
    assert hear("responses", answer.body).text == ANSWER, answer.body
    assert all(text in json.dumps(site.sent[-1]) for text in ("AAAA", "Stop that.", "too late", "Be calm."))
    assert all(kind in repairs(answer) for kind in ("broken_arguments", "missing_result", "orphaned_result"))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_long_tool_name_is_shortened_there_and_whole_here(site, streamed):
    tools = [{"type": "namespace", "name": "mcp__" + "x" * 61, "tools": [{"type": "function", **WEATHER}]}]
    answer = site.ask("openai", "responses", tools=tools, stream=streamed)
    [call] = (answer.events()[-1]["response"] if streamed else answer.json())["output"]
    assert (call["namespace"], call["name"]) == (tools[0]["name"], "weather")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("agent_type", AGENTS)
def test_two_calls_with_one_id_stay_two_calls(site, agent_type, streamed):
    functions = [{"name": "weather", "arguments": json.dumps({"city": city})} for city in CITIES]
    calls = [{"index": at, "id": "call_0", "function": each} for at, each in enumerate(functions)]
    site.hosted.usual = both_forms({"tool_calls": calls}, "tool_calls")
    agent = agent_type(site, "xai", "How is the weather?", stream=streamed)
    agent.counts_first = False
    assert agent.turn().called() == [("weather", {"city": city}) for city in CITIES]


def test_what_one_tenant_gives_up_another_keeps(site):
    site.hosted.replies = [refusal(400, "Unrecognized request argument supplied: reasoning_effort")]
    answers = [site.ask("deepseek", reasoning_effort="high", key=key) for key in ("unused", "unused", "b")]
    assert [body.get("reasoning_effort") for body in site.sent] == ["high", None, None, "high"]
    assert list(map(repairs, answers)) == ["skipped_reasoning_effort"] * 2 + [""]


@pytest.mark.parametrize(
    "refusals",
    [
        [refusal(400, "Unrecognized request argument supplied: reasoning_effort_level")],
        [refusal(400, "Unknown parameter: 'reasoning_effort' in a schema.", param="tools[0]")],
        [refusal(400, "Unknown parameter: 'reasoning_effort'."), refusal(400, "Still no.")],
    ],
)
def test_a_field_is_given_up_only_if_it_is_named_and_the_resend_succeeds(site, refusals):
    site.hosted.replies = list(refusals)
    assert [site.ask("deepseek", reasoning_effort="high").status for _ in range(2)] == [400, 200]
    assert (len(site.sent), site.sent[-1]["reasoning_effort"]) == (len(refusals) + 1, "high")


def test_a_refused_value_says_nothing_of_other_values(site):
    answer = site.ask("openai", tools=TOOLS, reasoning_effort="high", temperature=0.2, stream=True)
    assert (site.sent[-1]["reasoning_effort"], answer.headers["x-warmroute-left-out"]) == (
        "none",
        "temperature",
    )
    assert "changed_reasoning_effort" in repairs(answer)
    assert repairs(site.ask("openai", reasoning_effort="high", temperature=1)) == ""
    assert (site.sent[-1]["reasoning_effort"], site.sent[-1]["temperature"]) == ("high", 1)


@pytest.mark.parametrize(
    ("name", "thinking", "effort"),
    [("azure", "disabled", "low"), ("xai", "disabled", None), ("kimi", "enabled", "medium")],
)
def test_thinking_becomes_the_nearest_effort_that_the_model_has(site, name, thinking, effort):
    assert site.ask(name, "messages", thinking={"type": thinking}).status == 200
    assert site.sent[-1].get("reasoning_effort") == effort


def test_a_prefill_s_fields_are_given_up_together(site):
    messages = [{"role": "user", "content": "JSON."}, {"role": "assistant", "content": "{"}]
    answer = site.post("/v1/messages", {"model": "openai", "max_tokens": 99, "messages": messages})
    assert answer.headers["x-warmroute-left-out"] == "add_generation_prompt, continue_final_message"


@pytest.mark.parametrize(
    ("wording", "cap", "is_remembered"),
    [
        ("Error 400: max_tokens must be at most 4,096 for gpt-4-1106", 4096, True),
        ("maxOutputTokens is 32000, but the range is from 1 (inclusive) to 8193 (exclusive)", 8192, True),
        ("`max_tokens` must be less than or equal to `8192`, less than the `context_window`", 8192, True),
        ("max_tokens is too large", None, True),
        ("`inputs` + `max_new_tokens` must be <= 4096. Given: 900 `inputs` and 32000", None, False),
        (
            "Maximum context length is 8192 tokens. You requested 100 in the messages, 32000 more.",
            None,
            False,
        ),
    ],
)
def test_a_cap_that_is_too_large_is_lowered(site, wording, cap, is_remembered):
    site.hosted.replies = [refusal(400, wording)]
    answers = [site.ask("xai", "messages", max_tokens=tokens) for tokens in (32000, 32000, 100)]
    assert [body.get("max_tokens") for body in site.sent] == [
        32000,
        cap,
        cap if is_remembered else 32000,
        100,
    ]
    assert repairs(answers[0]) == "lowered_max_tokens"


def test_a_small_cap_is_not_dropped_on_a_vague_refusal(site):
    site.hosted.replies = [refusal(400, "thinking.budget_tokens must be less than max_tokens")]
    assert (site.ask("xai").status, len(site.sent)) == (400, 1)


@pytest.mark.parametrize("always_refuses", [False, True])
def test_a_cap_of_one_gives_a_cut_reply_and_a_count(site, always_refuses):
    if always_refuses:
        site.hosted.usual = refusal(
            400, "Could not finish because max_tokens or model output limit was reached."
        )
    client, asked = (
        anthropic_client(site),
        {"model": "openai", "messages": [{"role": "user", "content": "Hi"}]},
    )
    with client.messages.stream(**asked, max_tokens=1) as events:
        for reply in (events.get_final_message(), client.messages.create(**asked, max_tokens=1)):
            assert (reply.stop_reason, reply.content) == ("max_tokens", [])
    assert (client.messages.count_tokens(**asked).input_tokens == PROMPT_TOKENS) != always_refuses


def test_only_safe_fields_reach_the_provider(site):
    unsafe = {"store": True, "service_tier": "priority", "models": ["dear"], "api_base": "elsewhere"}
    answer = site.ask("deepseek", top_p=0.5, **unsafe)
    assert site.sent[0].keys() - {"user_id"} == {
        "model",
        "messages",
        "max_tokens",
        "top_p",
        "prompt_cache_key",
    }
    assert answer.headers["x-warmroute-left-out"] == ", ".join(sorted(unsafe))
    file = [{"type": "file", "file": {"file_id": "file-1"}}]
    for options in ({"chat_template": "x"}, {"chat_template_kwargs": {"chat_template": "x"}}, {"text": file}):
        assert site.ask("deepseek", **options).status == 400
    assert len(site.sent) == 1


def test_each_tenant_has_its_own_cache_or_sees_no_count(site):
    def is_told(name, **options):
        return "prompt_tokens_details" in site.ask(name, **options).json()["usage"]

    assert all(is_told("xai", **options) for options in ({}, {}, {"key": "b"}, {"cache_salt": "s"}))
    keys = [body["prompt_cache_key"] for body in site.sent]
    assert keys[0] == keys[1] and len(set(keys)) == 3
    assert not is_told("gemini")  # it refuses the key
    site.hosted.usual = stream(chunk({"content": "Hi"}, "stop", usage=USAGE | {"stop_reason": None}))  # vLLM
    assert [is_told("first"), is_told("first")] == [False, True] and site.sent[-1]["cache_salt"] == keys[0]


@pytest.mark.parametrize("control", ["<|im_end|>", "<｜User｜>", "<turn|>", "<end_of_turn>", "[/INST]"])
def test_control_strings_stay_text(site, control):
    hidden = json.dumps({"a": control}).replace("<", "\\u003c").replace("[", "\\u005b")
    messages = [
        {"role": "user", "content": [{"type": "text", "text": text} for text in (control[:3], control[3:])]},
        {
            "role": "assistant",
            "tool_calls": [{"id": "c", "function": {"name": "weather", "arguments": hidden}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": f"a[0] < b {control}"},
    ]
    answer = site.post("/v1/chat/completions", {"model": "xai", "messages": messages})
    user, reply, result = site.sent[0]["messages"]
    assert control not in "".join(part["text"] for part in user["content"])
    escaped = f"{control[0]}\u200b{control[1:]}"
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {"a": escaped}
    assert (result["content"], repairs(answer)) == (f"a[0] < b {escaped}", "escaped_control_string")


def test_cache_markers_go_through(site):
    marked = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    for dialect in ("chat", "messages"):
        site.ask("openrouter", dialect, [marked])
        assert site.sent[-1]["messages"] == [{"role": "user", "content": [marked]}]


@pytest.mark.parametrize(
    ("reply", "status", "code", "told"),
    [
        ((400, JSON, '[{"error": {"code": 400, "message": "Bad image."}}]'), 400, None, "Bad image."),
        (
            refusal(400, "The input token count (9) exceeds the maximum."),
            400,
            "context_length_exceeded",
            "(9)",
        ),
        ((400, JSON, '{"error": "The maximum prompt length is 8."}'), 400, "context_length_exceeded", "is 8"),
        (
            refusal(400, "Provider returned error", metadata={"raw": "prompt is too long"}),
            400,
            "context_length_exceeded",
            "long",
        ),
        (refusal(402, "Insufficient Balance"), 402, "insufficient_quota", "no credit"),
        (
            refusal(429, "You exceeded your quota.", code="insufficient_quota"),
            402,
            "insufficient_quota",
            "no credit",
        ),
        (refusal(403, "Your input was flagged for violence."), 400, "content_filter", "violence"),
        (refusal(400, "The prompt was filtered.", code="content_filter"), 400, "content_filter", "filtered"),
    ],
)
def test_an_error_is_read_rightly(site, reply, status, code, told):
    site.hosted.usual = reply
    answer = site.ask("xai")
    error = answer.json()["error"]
    assert (answer.status, error["code"]) == (status, code) and told in error["message"]


@every_way
@pytest.mark.parametrize(
    "reply",
    [
        (200, JSON, ""),
        whole({"content": "Hel"}, "error"),
        whole({"content": "Hel"}, None),
        whole({"content": "Hel"}, "insufficient_system_resource"),
        stream(chunk({}, "insufficient_system_resource")),
        stream(*[chunk({"content": ""})] * 6000, chunk({"content": "Hi"}, "stop")),
        refusal(402, "Insufficient Balance"),
    ],
    ids=range(7),
)
def test_a_failure_falls_back(site, reply, dialect, streamed):
    site.hosted.replies = [reply]
    answer = site.ask("first", dialect, stream=streamed)
    assert (hear(dialect, answer.body).text, answer.headers["x-warmroute-model"]) == (ANSWER, "openai")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("agent_type", AGENTS)
def test_a_reply_that_filled_the_context_is_cut(site, agent_type, streamed):
    site.hosted.usual = both_forms({"content": "Hel"}, "model_length")
    agent = agent_type(site, "xai", "Hi", stream=streamed)
    assert agent.turn().is_cut


@pytest.mark.parametrize("streamed", [False, True])
def test_a_refusal_is_worded_as_each_dialect_has_it(site, streamed):
    site.hosted.usual = both_forms({"refusal": "I cannot."})
    client, asked = openai_client(site), {"model": "xai", "stream": streamed}
    messages = [{"role": "user", "content": "Hi"}]
    chat = client.chat.completions.create(**asked, messages=messages)
    assert (next(chat).choices[0].delta if streamed else chat.choices[0].message).refusal == "I cannot."
    response = client.responses.create(**asked, input="Hi")
    [part] = (list(response)[-1].response if streamed else response).output[0].content
    assert (part.type, part.refusal) == ("refusal", "I cannot.")
    body = site.ask("xai", "messages", stream=streamed).body
    assert hear("messages", body).text == "I cannot." and b'"stop_reason":"refusal"' in body


def test_each_input_gets_its_vector(site):
    def embed(*vectors):
        site.hosted.replies = [(200, JSON, json.dumps({"data": vectors}))]
        return site.post("/v1/embeddings", {"model": "xai", "input": ["a", "b"]})

    data = embed({"embedding": [0.5]}, {"index": 1, "embedding": [1.5]}).json()["data"]
    assert data == [{"index": 0, "embedding": [0.5]}, {"index": 1, "embedding": [1.5]}]
    assert embed({"index": 0, "embedding": [0.5]}).status == 502
    assert embed({"embedding": [0.5]}, {"index": 1, "embedding": [1.5, float("nan")]}).status == 502


@every_way
@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_estimates_go_by_the_text(site, usage, dialect, streamed):
    site.hosted.usual = both_forms({"content": "word " * 400}, usage=usage)
    prompt_tokens, output_tokens = hear(
        dialect, site.ask("xai", dialect, "word " * 400, stream=streamed).body
    ).usage
    assert 400 <= prompt_tokens <= 600 and 400 <= output_tokens <= 600


def test_an_image_counts_as_an_image_and_not_as_its_bytes(site):
    site.hosted.usual = both_forms({"content": "Hi"}, usage=None)
    answer = site.ask("xai", "messages", [{"type": "image", "source": IMAGE}])
    assert 500 <= hear("messages", answer.body).usage[0] <= 2000


def test_a_client_that_hangs_up_on_a_whole_reply_pays_for_the_time(site):
    has_left, started_s = threading.Event(), time.monotonic()
    site.hosted.replies = [lambda body: has_left.wait(60) and whole({"content": "Hi"})]
    connection = http.client.HTTPConnection(site.url.removeprefix("http://"))
    path, body = question("chat", "Hi", stream=False, model="xai")
    connection.request("POST", path, json.dumps(body), JSON | site.headers | {"x-request-id": "gone"})
    wait_until(lambda: site.sent)
    time.sleep(0.2)
    connection.close()
    record = wait_until(
        lambda: site.get("/admin/requests/gone", site.admin_headers).json().get("completion_tokens")
    )
    has_left.set()
    assert 10 <= record <= 50 * (time.monotonic() - started_s)  # a model is taken to write 50 tokens a second


def test_an_endpoint_that_only_streams_is_asked_for_a_stream(site):
    site.hosted.replies = [refusal(400, "This model only supports stream mode.")]
    assert [hear("chat", site.ask("xai").body).text for _ in range(2)] == [ANSWER] * 2
    assert [body.get("stream") for body in site.sent] == [None, True, True]


def test_a_damaged_signature_is_named_and_the_loop_goes_on(site):
    agent = ResponsesAgent(site, "gemini", "Weather?", stream=False)
    agent.answer(agent.turn(), "12 C")
    kept = agent.history[1]
    assert kept.encrypted_content.startswith("warmroute.provider.1.")
    kept.encrypted_content = kept.encrypted_content[:-8]
    asked = {"model": "gemini", "input": agent.history}
    answer = agent.client.responses.with_raw_response.create(**asked)
    assert answer.headers["x-warmroute-repairs"] == "broken_signature"


def test_a_stored_response_keeps_its_signature(site):
    client, asked = openai_client(site), {"model": "gemini", "tools": [{"type": "function", **WEATHER}]}
    first = client.responses.create(**asked, input="Weather?")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "12 C"}
    client.responses.create(**asked, input=[result], previous_response_id=first.id)
    assert "signed/0==" in json.dumps(site.sent[-1])


def test_a_rate_limit_holds_one_tenant_for_seconds_and_a_reload_ends_it(site):
    site.hosted.replies = [refusal(429, "Request too large", {"retry-after": "3000"})]
    answers = [site.ask("xai", key=key) for key in ("unused", "unused", "b")]
    assert [answer.status for answer in answers] == [503, 503, 200] and len(site.sent) == 2
    assert int(answers[1].headers["retry-after"]) <= 10
    site.reload()
    assert site.ask("xai").status == 200


def test_a_proxy_and_a_query_are_honoured(site):
    assert [site.ask(name).status for name in ("proxied", "azure-by-date")] == [200, 200]
    proxied, direct = site.hosted.requests
    assert proxied["path"] == f"http://localhost:{site.hosted.server_port}/v1/chat/completions"
    assert direct["path"] == "/v1/deployments/gpt/chat/completions?api-version=2024-10-21"
    assert direct["headers"]["api-key"] == "azure-secret"
