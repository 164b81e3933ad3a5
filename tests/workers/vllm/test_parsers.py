import pytest

from tests.support.models import TINY_TEMPLATE
from tests.support.rendering import all_template_names, template_source, tiny_renderer
from warmroute_workers.vllm.parsers import Parsers, choose_parsers, known_parsers, overridden

EXPECTED = {
    ("deepseek_v3", "deepseek_r1"): "deepseek-r1 more/deepseek-r1-distill",
    ("deepseek_v3", None): "deepseek-v3",
    ("deepseek_v31", "deepseek_v3"): "deepseek-v3.1",
    ("deepseek_v41", "deepseek_v41"): "deepseek-v4.1-flash",
    ("gemma4", "gemma4"): "gemma-4",
    ("glm47", "glm45"): "glm-4.5 glm-4.7 glm-5.3",
    ("granite", None): "granite-3.3",
    ("granite4", None): "granite-4.0",
    ("hermes", "deepseek_r1"): "qwen3-thinking-2507",
    ("hermes", "qwen3"): "qwen3 smollm3",
    ("hermes", None): "hermes-3-tool-use qwen2.5 qwen3-instruct-2507 smollm2 phi-4",
    ("kimi_k2", "kimi_k2"): "kimi-k2.5",
    ("kimi_k2", None): "kimi-k2",
    ("llama3_json", None): "llama-3.1 llama-3.2 llama-3.3 more/llama-3.1-json",
    ("minimax_m2", "minimax_m2"): "minimax-m2",
    ("minimax_m3", "minimax_m3"): "minimax-m3",
    ("mistral", "mistral"): "ministral-3-reasoning mistral-medium-3.5",
    ("mistral", None): "mistral-nemo more/devstral-small",
    ("muse_glimmer", "muse_glimmer"): "muse-glimmer",
    ("openai", "openai_gptoss"): "gpt-oss",
    ("deepseek_v4", "deepseek_v4"): "more/deepseek-v4",
    ("hy_v3", "hy_v3"): "more/hy3",
    ("lfm2", None): "more/lfm2.5",
    ("ling3", "ling3"): "more/ling-3",
    ("minicpm5", "qwen3"): "more/minicpm5",
    ("olmo3", None): "more/olmo-3-instruct",
    ("olmo3", "deepseek_r1"): "more/olmo-3-think",
    ("poolside_v1", "poolside_v1"): "more/laguna",
    ("qwen3_coder", "nemotron_v3"): "nemotron-3-nano",
    ("qwen3_coder", "qwen3"): "qwen3.5 qwen3.6 qwen3.8",
    ("qwen3_coder", None): "qwen3-coder",
    (None, None): "gemma-3 llama-4 phi-3.5 phi-4-mini tinyllama",
}


def writing(call):
    """A ChatML template that writes each call in this way."""
    loops = (
        "{% for message in messages %}<|im_start|>{{ message.content }}{% for call in message.tool_calls %}"
    )
    return loops + call.replace("NAME", "{{ call.function.name }}") + "{% endfor %}{% endfor %}"


def test_real_templates():
    found = {name: known_parsers("llama", template_source(name)) for name in all_template_names()}
    assert found == {name: pair for pair, names in EXPECTED.items() for name in names.split()}


@pytest.mark.parametrize(
    ("model_type", "template", "expected"),
    [
        ("llama", TINY_TEMPLATE, ("hermes", "qwen3")),
        ("qwen4_moe", "", ("qwen4", "qwen4")),
        ("ergo", "", ("ergo", "ergo")),
        ("llama", "<|im_start|> drops <think> from history; add_generation_prompt", ("hermes", None)),
        ("llama", "{% if add_generation_prompt %}<think>{% endif %}", (None, "deepseek_r1")),
        ("kimi_k3", "", ("kimi_k3", "kimi_k3")),
        ("kimi_linear", "", ("kimi_k3", "kimi_k3")),
        ("kimi_linear", "<|tool_calls_section_begin|>", ("kimi_k2", None)),
        ("llama", writing('<tool_call>{"arguments": {}, "name": "NAME"}'), ("hermes", None)),
        ("kimi_linear", TINY_TEMPLATE, ("hermes", "qwen3")),
        ("llama", writing("<tool_call>NAME<arg_key>k</arg_key>"), ("glm47", None)),
        ("llama", writing("<tool_call>NAME(arguments)</tool_call>"), (None, None)),
        ("llama", writing('<call>{"name": "NAME", "arguments": 1}'), (None, None)),
        ("llama", writing("<|header_start|>[NAME(key=1)]"), ("llama4_pythonic", None)),
        ("llama", "<|im_start|>{{ tools }}", (None, None)),
        ("llama", '{{ xml_tools }}<tool_call>\n{"name": <name>, "arguments": <json>}', ("hermes", None)),
        ("mistral", "", ("mistral", None)),
        (None, "", (None, None)),
    ],
)
def test_the_template_decides_unless_vllm_renders_by_code(model_type, template, expected):
    assert known_parsers(model_type, template) == expected


def test_the_operator_has_the_last_word():
    assert overridden(Parsers("hermes", "qwen3"), "auto", "none") == ("hermes", None)
    assert overridden(Parsers(), "xlam", "auto") == ("xlam", None)


@pytest.mark.parametrize(
    ("template", "absent", "expected"),
    [
        ("more/deepseek-r1-distill", "<｜tool▁calls▁begin｜>", (None, "deepseek_r1")),
        ("more/olmo-3-think", "<think>", ("olmo3", "olmo3")),
        ("more/olmo-3-think", "<think> Ġ</", ("olmo3", None)),
        ("llama-3.1", "<|python_tag|>", (None, None)),
    ],
)
def test_no_parser_is_chosen_that_cannot_start_with_the_vocabulary(template, absent, expected):
    assert (
        known_parsers("llama", template_source(template), lambda text: text not in absent.split()) == expected
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TINY_TEMPLATE, []),
        (writing("<call>NAME"), ["No tool-call parser is known to fit"]),
        (
            "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}",
            ["only the calls that a request forces"],
        ),
        (TINY_TEMPLATE.replace("think>", "thinking>"), ["No reasoning parser is known to fit"]),
    ],
    ids=["known", "unknown calls", "no calls", "unknown thoughts"],
)
def test_the_operator_hears_where_no_parser_is_known_to_fit(template, expected):
    renderer = tiny_renderer(model={"template": template}, fast_engines=False)
    assert all(text in line for text, line in zip(expected, choose_parsers(renderer)[1], strict=True))
    assert choose_parsers(renderer, "xlam", "qwen3") == (("xlam", "qwen3"), [])
