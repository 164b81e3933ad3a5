"""The parsers that we choose, as vLLM's own classes, on the replies that each family's template writes."""

import base64
import contextlib
import json
import os
import subprocess
from pathlib import Path

import msgspec
import pytest

from tests.support import newest_vllm
from tests.support.real import vllm_command
from tests.support.rendering import all_template_names, harmony_renderer
from tests.workers.vllm import families
from warmroute.fleet.engines.info import Parsers
from warmroute.fleet.engines.vllm.request import bears_interval
from warmroute.prompt.tokenizers.ranks import BYTE_OF_CHARACTER
from warmroute_workers.vllm import install, parsers

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

VERSIONS = pytest.mark.parametrize("version", [install.CPU_VERSION, newest_vllm.VERSION])
HARMONY_RANKS = 199_998
# Marks that vLLM's only parser for the family leaves in the text, which is otherwise whole. The
# router removes them from a reply's ends.
STRAY_MARKS = {
    install.CPU_VERSION: {"gpt-oss": "<|return|>", "minimax-m3": "</mm:think>"},
    newest_vllm.VERSION: {"gpt-oss": "<|return|>"},
}


def write_harmony_ranks(folder):
    """vLLM would download them."""
    tokens = map(harmony_renderer().checkpoint.vocabulary.token_text, range(HARMONY_RANKS))
    spelled = (base64.b64encode(token.translate(BYTE_OF_CHARACTER).encode("latin-1")) for token in tokens)
    (folder / "o200k_base.tiktoken").write_bytes(
        b"".join(b"%s %d\n" % pair[::-1] for pair in enumerate(spelled))
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each version of vLLM: what its parsers were given, and what came out."""
    folder, models, processes = tmp_path_factory.mktemp("parsers"), {}, {}
    write_harmony_ranks(folder)
    for name in all_template_names():
        renderer = families.stand_in(name, folder / name)
        chosen, _ = parsers.choose_parsers(renderer)
        cases = families.cases(name, renderer, chosen)
        models[name] = {"folder": renderer.settings.model, "parsers": chosen, "cases": cases}
    (folder / "models.json").write_bytes(msgspec.json.encode(models))
    script = Path(__file__).with_name("parse_replies.py")
    pythons = (vllm_command().with_name("python"), newest_vllm.python_command())
    for version, python in zip((install.CPU_VERSION, newest_vllm.VERSION), pythons, strict=True):
        environment = os.environ | {"TIKTOKEN_ENCODINGS_BASE": str(folder)}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        processes[version] = subprocess.Popen(
            [python, script, "models.json", version], cwd=folder, env=environment
        )
    assert [process.wait() for process in processes.values()] == [0, 0]
    return {version: (models, json.loads((folder / version).read_text())) for version in processes}


def plain(outcome):
    reasoning, content, calls = outcome
    for call in calls:
        with contextlib.suppress(ValueError, TypeError):
            call[1] = json.loads(call[1])
    return [reasoning.strip(), content.strip(), calls]


def each_case(run):
    for name, model in run[0].items():
        assert isinstance(run[1][name], dict), f"{name}: {run[1][name]}"
        for label, case in model["cases"].items():
            outcomes = {interval: plain(outcome) for interval, outcome in run[1][name][label].items()}
            yield name, Parsers(*model["parsers"]), label, case, outcomes


@VERSIONS
def test_each_reply_comes_out_whole_and_in_its_field(runs, version):
    wrong = {}
    for name, _, label, case, outcomes in each_case(runs[version]):
        reasoning, content, calls = outcome = outcomes["1"]
        if not (reasoning or content or [call for call in calls if call[0] == families.CALL[0]]):
            outcome = outcomes["None"]  # the router asks again for such a reply, unstreamed
        if mark := STRAY_MARKS[version].get(name):
            outcome = [outcome[0], outcome[1].removeprefix(mark).removesuffix(mark), outcome[2]]
        if outcome != case["expected"]:
            wrong[name, label] = outcome
    assert wrong == {}


@VERSIONS
def test_several_tokens_to_an_event_change_nothing_where_the_router_asks_for_them(runs, version):
    changed = {
        (parser, label, interval): outcome
        for _, parser, label, case, outcomes in each_case(runs[version])
        for interval, outcome in outcomes.items()
        if bears_interval(parser, "tools" in case["fields"])
        if interval != "None" and outcome != outcomes["1"]
    }
    assert changed == {}
