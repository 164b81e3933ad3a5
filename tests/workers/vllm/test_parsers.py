import subprocess

import pytest

from tests.support.models import TINY_TEMPLATE
from tests.support.real import vllm_command
from tests.support.shared import shared_path
from warmroute_workers.vllm import parsers
from warmroute_workers.vllm.parsers import Parsers, known_parsers, overridden

EXPECTED = {
    ("deepseek_v3", "deepseek_r1"): "deepseek-r1",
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
    ("llama3_json", None): "llama-3.1 llama-3.2 llama-3.3",
    ("llama4_pythonic", None): "llama-4",
    ("minimax_m2", "minimax_m2"): "minimax-m2",
    ("minimax_m3", "minimax_m3"): "minimax-m3",
    ("mistral", "mistral"): "ministral-3-reasoning mistral-medium-3.5",
    ("mistral", None): "mistral-nemo",
    ("muse_glimmer", "muse_glimmer"): "muse-glimmer",
    ("openai", "openai_gptoss"): "gpt-oss",
    ("phi4_mini_json", None): "phi-4-mini",
    ("qwen3_coder", "nemotron_v3"): "nemotron-3-nano",
    ("qwen3_coder", "qwen3"): "qwen3.5 qwen3.6 qwen3.8",
    ("qwen3_coder", None): "qwen3-coder",
    (None, None): "gemma-3 phi-3.5 tinyllama",
}


def test_real_templates():
    templates = shared_path("render/templates").glob("*.jinja")
    found = {path.stem: known_parsers("llama", path.read_text()) for path in templates}
    assert found == {name: pair for pair, names in EXPECTED.items() for name in names.split()}


@pytest.mark.parametrize(
    ("model_type", "template", "expected"),
    [
        ("llama", TINY_TEMPLATE, ("hermes", "qwen3")),
        ("llama", "<|im_start|> drops <think> from history; add_generation_prompt", ("hermes", None)),
        ("llama", "{% if add_generation_prompt %}<think>{% endif %}", (None, "deepseek_r1")),
        ("kimi_k3", "", ("kimi_k3", "kimi_k3")),
        ("kimi_linear", "", ("kimi_k3", "kimi_k3")),
        ("kimi_linear", "<|tool_calls_section_begin|>", ("kimi_k2", None)),
        ("mistral", "", ("mistral", None)),
        (None, "", (None, None)),
    ],
)
def test_the_template_decides_unless_vllm_renders_by_code(model_type, template, expected):
    assert known_parsers(model_type, template) == expected


def test_the_operator_has_the_last_word():
    assert overridden(Parsers("hermes", "qwen3"), "auto", "none") == ("hermes", None)
    assert overridden(Parsers(), "xlam", "auto") == ("xlam", None)


@pytest.mark.vllm
def test_vllm_has_every_parser_that_we_choose():
    rows = [*parsers._BY_MODEL_TYPE.values(), *(row for _, row in parsers._BY_TEMPLATE), *EXPECTED]
    program = (
        "from vllm.tool_parsers import ToolParserManager as tools\n"
        "from vllm.reasoning import ReasoningParserManager as reasoning\n"
        "print(*tools.list_registered())\nprint(*reasoning.list_registered())"
    )
    output = subprocess.check_output([vllm_command().with_name("python"), "-c", program], text=True)
    for chosen, line in zip(zip(*rows, strict=True), output.splitlines()[-2:], strict=True):
        assert set(chosen) - {None} <= set(line.split())
