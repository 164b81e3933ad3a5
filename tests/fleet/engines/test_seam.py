"""An engine's own words stay in its folder.

The public chat dialect is vLLM's, so the fields that our clients may send are not among them.
"""

import ast
import re
from pathlib import Path

import pytest

import warmroute

ROOT = Path(warmroute.__file__).parent
ENGINES = ROOT / "fleet" / "engines"
OWN_WORDS = {
    "vllm": (
        *(r"vllm:\w", "kv_transfer_params", "remote_kv_source", "do_remote_", "/kv_event_sources"),
        *(
            "/warmroute/info",
            "/v1/load_lora_adapter",
            "num_gpu_blocks",
            "kv_cache_size_tokens",
        ),
        *("--enable-prompt-tokens-details", "--enable-auto-tool-choice"),
    ),
    "sglang": (r"sglang:\w", "/server_info", "matched_stop", "CPU_PINNED", "return_prompt_token_ids"),
}
SHARED_WORDS = ("guided_", "x-data-parallel-rank", "prompt_token_ids", "return_token_ids", "lora_path")


def code_words(file):
    """Its names and strings. Comments and docstrings may explain what an engine does."""
    tree = ast.parse(file.read_text())
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    words = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and id(node) not in prose:
            words.append(str(node.value))
        words += [getattr(node, field, None) for field in ("id", "attr", "module")]
    return "\n".join(filter(None, words))


@pytest.fixture(scope="module")
def sources():
    return {file: code_words(file) for file in ROOT.rglob("*.py")}


def files_with(sources, pattern):
    return {file for file, words in sources.items() if re.search(pattern, words, re.IGNORECASE)}


def strays(sources, pattern, home):
    found = files_with(sources, pattern)
    assert any(file.is_relative_to(home) for file in found), f"{pattern} is no longer a word of {home.name}"
    return [file for file in found if not file.is_relative_to(home) and not file.is_relative_to(ROOT / "api")]


@pytest.mark.parametrize("engine", OWN_WORDS)
def test_no_field_route_or_metric_of_an_engine_appears_elsewhere(sources, engine):
    found = {word: strays(sources, word, ENGINES / engine) for word in OWN_WORDS[engine]}
    assert {word: files for word, files in found.items() if files} == {}


def test_nor_one_that_engines_share(sources):
    assert [file for word in SHARED_WORDS for file in strays(sources, word, ENGINES)] == []


@pytest.mark.parametrize("engine", OWN_WORDS)
def test_only_detection_imports_a_particular_engine(sources, engine):
    assert strays(sources, rf"warmroute\.fleet\.engines\.{engine}\b", ENGINES / engine) == [
        ENGINES / "detect.py"
    ]
