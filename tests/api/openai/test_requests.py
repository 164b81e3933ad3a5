import copy
import json

import pytest

from tests.api.streams import HI, refusal
from warmroute.api.openai import chat, completions, embeddings, tokenize
from warmroute.api.shapes import MAX_MESSAGES, MAX_PROMPTS

READ = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}
WRITE = {"type": "function", "function": {"name": "write"}}
SEARCH = {"type": "web_search"}
DIALECTS = [(chat, {"messages": HI}), (completions, {"prompt": "Hi"}), (embeddings, {"input": "Hi"})]


def chat_request(**fields):
    return chat.parse({"messages": HI, **fields}).request


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages: At least one"),
        ({"messages": "Hi"}, "messages: Expected `array`"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role: Unknown role 'wizard'"),
        ({"messages": [*HI, {"content": "x"}]}, "messages[1]: Object missing required field `role`"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content:"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0]:"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "field `image_url`"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0]:"),
        ({"model": 3}, "model:"),
        ({"stream": "yes"}, "stream:"),
        ({"max_tokens": 0}, "max_tokens:"),
        ({"max_tokens": True}, "max_tokens:"),
        ({"n": 129}, "n: Expected `int` <= 128"),
        ({"temperature": "hot"}, "temperature:"),
        ({"temperature": -1}, "temperature:"),
        ({"top_p": 1.5}, "top_p:"),
        ({"seed": 2**64}, "seed:"),
        ({"stop": ["a", ""]}, "stop[1]:"),
        ({"stop_token_ids": [-1]}, "stop_token_ids[0]:"),
        ({"logit_bias": {"the": 1}}, "logit_bias:"),
        ({"logprobs": 3}, "logprobs:"),
        ({"top_logprobs": 2}, "`logprobs` must be true"),
        ({"tools": [{"type": "function"}]}, "tools[0]:"),
        ({"tools": [{"type": "custom", "custom": {"name": "patch"}}]}, "/v1/responses"),
        ({"tools": [SEARCH]}, "hosted tool"),
        ({"tools": [READ, SEARCH], "tool_choice": SEARCH}, "cannot be forced"),
        ({"tools": [READ], "tool_choice": WRITE}, "no tool named 'write'"),
        ({"tool_choice": "required"}, "`tools` is empty"),
        ({"tool_choice": "always"}, "tool_choice:"),
        ({"functions": [{"name": "read"}]}, "send `tools`"),
        ({"response_format": {"type": "json_schema"}}, "`json_schema`"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message:"),
        ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs:"),
        ({"prompt_embeds": "AAAA"}, "prompt_embeds:"),
    ],
)
def test_a_bad_chat_field_is_named(fields, named):
    assert named in refusal(chat.parse, {"messages": HI, **fields})


def test_an_error_does_not_repeat_a_huge_value():
    huge = "x" * 10**6
    for fields in ({"tool_choice": huge}, {"messages": [{"role": huge}]}):
        assert len(refusal(chat.parse, {"messages": HI, **fields})) < 400


def test_the_number_of_messages_is_limited():
    assert len(chat_request(messages=HI * MAX_MESSAGES).input.messages) == MAX_MESSAGES
    assert f"the limit is {MAX_MESSAGES}" in refusal(chat.parse, {"messages": HI * (MAX_MESSAGES + 1)})


@pytest.mark.parametrize(("dialect", "body"), DIALECTS)
def test_fields_that_belong_to_the_router_never_pass(dialect, body):
    owned = {
        "kv_transfer_params": {"prompt_token_ids": [1], "remote_host": "elsewhere"},
        "ec_transfer_params": {},
        "kv_cache_report_mode": "full",
        "prompt_token_ids": [1],
    }
    places = {**owned, "vllm_xargs": {**owned, "kept": 1}, "sampling_params": {"extra_args": owned}}
    request = dialect.parse({**body, **places}).request
    assert request.options == {"vllm_xargs": {"kept": 1}, "sampling_params": {"extra_args": {}}}
    assert "skipped_router_field:kv_transfer_params" in request.repairs


@pytest.mark.parametrize(("dialect", "body"), DIALECTS)
def test_unknown_fields_pass_and_are_counted(dialect, body):
    request = dialect.parse({**body, "next_year": {"a": None}, "user": "u"}).request
    assert (request.options, request.repairs) == (
        {"next_year": {"a": None}, "user": "u"},
        ["unknown_field:next_year"],
    )


def test_only_the_sampling_that_the_client_set_is_sent():
    request = chat_request(
        temperature=0, top_p=None, ignore_eos=None, n=2, max_tokens=5, max_completion_tokens=9
    )
    assert (request.options, request.choice_count, request.max_tokens) == ({"temperature": 0}, 2, 9)
    assert request.repairs == []


@pytest.mark.parametrize("field", ["echo", "return_prompt_text"])
def test_fields_that_make_vllm_drop_ids_ask_for_worker_mode(field):
    request = chat_request(**{field: True})
    assert request.input.echo
    assert request.options == {field: True}


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 0}, {"use_beam_search": True}, {"echo": True}])
def test_what_vllm_gives_only_whole(fields):
    assert chat_request(**fields).unstreamable
    assert not chat_request(logprobs=True).unstreamable


def test_messages_and_tools_stay_as_sent():
    body = {
        "messages": [
            {"role": "system", "tools": [READ]},
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": '{"a'}}],
            },
            {"role": "assistant", "content": "Once", "partial": True, "name": "Kim"},
        ],
        "tools": [{**WRITE, "extra": 1}],
        "tool_choice": {"type": "function", "function": {"name": "read"}},
    }
    conversation = chat.parse(copy.deepcopy(body)).request.input
    kept = {
        "messages": conversation.messages,
        "tools": conversation.tools,
        "tool_choice": conversation.tool_choice,
    }
    assert json.dumps(kept) == json.dumps(body)


def test_a_hosted_tool_beside_others_is_skipped():
    request = chat_request(tools=[SEARCH, READ])
    assert (request.input.tools, request.repairs) == ([READ], ["skipped_hosted_tool:web_search"])


def test_allowed_tools_leave_the_list_whole():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WRITE]}}
    conversation = chat_request(tools=[READ, WRITE], tool_choice=choice).input
    assert (conversation.tools, conversation.tool_choice) == ([READ, WRITE], "required")
    assert conversation.allowed_tools == ["write"]


def test_continuing_a_message_needs_no_second_flag():
    assert not chat_request(continue_final_message=True).input.add_generation_prompt


def test_thinking_as_kimi_and_deepseek_spell_it():
    assert chat_request(thinking={"type": "disabled"}).input.thinking is False
    conversation = chat_request(thinking={"type": "enabled", "effort": "low"}).input
    assert (conversation.thinking, conversation.reasoning_effort) == (True, "low")


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("a", ["a"]), (["a", "b"], ["a", "b"]), ([0, 2], [[0, 2]]), ([[1], [2, 3]], [[1], [2, 3]])],
)
def test_the_four_shapes_of_a_prompt(prompt, expected):
    request = completions.parse({"prompt": prompt}).request
    assert (request.input.prompts, request.max_tokens) == (expected, 16)
    assert embeddings.parse({"input": prompt}).request.input.prompts == expected


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": None}, "prompt:"),
        ({"prompt": []}, "prompt:"),
        ({"prompt": [[1], []]}, "prompt[1]:"),
        ({"prompt": [1, -1]}, "prompt[1]:"),
        ({"prompt": [1, True]}, "prompt[1]:"),
        ({"prompt": [2**32]}, "prompt[0]:"),
        ({"prompt": ["a", 1]}, "prompt[1]:"),
        ({"prompt": ["a"] * (MAX_PROMPTS + 1)}, f"the limit is {MAX_PROMPTS}"),
        ({"prompt": ["a"] * MAX_PROMPTS, "n": 2}, "times `n`"),
        ({"suffix": "end"}, "suffix:"),
        ({"max_tokens": 0}, "unless `echo`"),
    ],
)
def test_a_bad_completions_field_is_named(fields, named):
    assert named in refusal(completions.parse, {"prompt": "Hi", **fields})


def test_scoring_a_prompt_needs_no_output():
    request = completions.parse({"prompt": "Hi", "echo": True, "max_tokens": 0, "logprobs": 1}).request
    assert (request.max_tokens, request.unstreamable) == (0, True)


def test_tokenize_reads_a_chat_body_as_chat_does():
    body = {"messages": HI, "tools": [READ], "reasoning_effort": "low", "add_generation_prompt": False}
    assert tokenize.parse_tokenize(body).input == chat.parse(body).request.input


def test_tokenize_and_detokenize_bodies():
    request = tokenize.parse_tokenize({"prompt": "", "add_special_tokens": False, "return_token_strs": True})
    assert (request.input.prompts, request.input.add_special_tokens) == ([""], False)
    assert request.options == {"return_token_strs": True}
    assert "either" in refusal(tokenize.parse_tokenize, {"prompt": "a", "messages": HI})
    assert "either" in refusal(tokenize.parse_tokenize, {})
    assert "tokens[0]" in refusal(tokenize.parse_detokenize, {"tokens": ["a"]})
