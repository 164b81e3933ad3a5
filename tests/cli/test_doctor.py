import asyncio

import pytest
from click.testing import CliRunner

from tests.support.cluster import Cluster, free_port
from tests.support.models import TINY_TEMPLATE, tiny_model
from warmroute.cli.doctor import command
from warmroute.fleet.discovery.pods import Place
from warmroute.fleet.verify import cache_check


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tiny_model(tmp_path / "model")) as cluster:
        yield cluster


def doctor(cluster, *flags):
    workers = [f"--worker={worker.url}" for worker in cluster.workers]
    arguments = [f"--model={cluster.settings.model}", "--served-model-name=sim", *workers, *flags]
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    return result.exit_code, result.output


def test_a_sound_fleet(cluster):
    cluster.add_worker(ranks=2)
    status, output = doctor(cluster)
    assert (status, output.splitlines()[-1]) == (0, "0 faults, 0 warnings.")
    for text in ("simulated", "runs the ids", "rank 1: its KV events flow", "found 48 of 49 tokens cached"):
        assert text in output


def test_missing_flags_and_parsers_are_warnings(cluster):
    cluster.add_worker()
    cluster.add_worker(addon=False, events=False, tool_parser=None, reports_cached_tokens=False)
    status, output = doctor(cluster)
    assert status == 0
    for text in ("--kv-events-config", "--tool-call-parser", "--enable-prompt-tokens-details", "mixed tool"):
        assert text in output


def test_events_that_do_not_show_the_prompt(cluster, monkeypatch):
    monkeypatch.setattr(cache_check, "_EVENT_WAIT_S", 0.5)
    mute, other = cluster.add_workers(2)
    endpoint = other.get("/kv_event_sources").json()["0"]["endpoint"]
    cluster.workers.remove(other)
    assert f"sent no KV events at {endpoint}" in doctor(cluster, f"--kv-events={mute.url}={endpoint}")[1]


@pytest.mark.parametrize("addon", [True, False])
def test_a_mismatch_shows_the_first_differing_token_and_its_likely_cause(cluster, addon):
    cluster.add_worker(addon=addon, render={"chat_template": TINY_TEMPLATE.replace("Call a", "Call the")})
    status, output = doctor(cluster)
    assert status == 1
    [line] = [line for line in output.splitlines() if "other text" in line]
    for text in ("fault", "after '<|im_start|>system\\nCall'", "' a tool", "' the tool", "--chat-template"):
        assert text in line


def test_a_prefill_worker_that_hands_no_kv_over(cluster):
    worker = cluster.add_worker()
    cluster.workers.remove(worker)
    cluster.add_worker()
    status, output = doctor(cluster, f"--prefill-worker={worker.url}")
    assert status == 1 and output.count("start it with --role prefill") == 1


def test_a_worker_that_ignores_ids(cluster):
    cluster.add_worker().faults(ignore_ids=True)
    status, output = doctor(cluster)
    assert status == 1 and "ignores the ids" in output


def test_a_worker_that_is_down_is_named_without_its_credentials(cluster):
    port = free_port()
    status, output = doctor(cluster, f"--worker=http://ops:secret@127.0.0.1:{port}")
    assert status == 1
    assert f"Worker http://127.0.0.1:{port}\n  fault    cannot connect: Connection refused" in output


def test_model_files_are_checked_without_workers(cluster, tmp_path):
    plain = tiny_model(tmp_path / "plain", template=None)
    status, output = doctor(cluster, f"--model={plain}")
    assert status == 0 and "no chat template" in output
    (plain / "tokenizer.json").write_text("{")
    status, output = doctor(cluster, f"--model={plain}")
    assert status == 1 and "tokenizer.json" in output


@pytest.mark.parametrize(
    ("template", "sign"),
    [
        ("{{ bos_token }}" + TINY_TEMPLATE, "writes bos_token, which tokenizer_config.json does not name"),
        ("<|start|>" + TINY_TEMPLATE, "writes <|start|>, for which the vocabulary has no token"),
        (TINY_TEMPLATE.replace("im_end", "endoftext"), "ends a reply with '<|endoftext|>"),
    ],
    ids=["no BOS", "foreign markup", "no stop id"],
)
def test_a_template_that_does_not_fit_the_other_files_is_a_warning(cluster, template, sign):
    status, output = doctor(cluster, f"--chat-template={template}")
    assert (status, output.splitlines()[-1]) == (0, "0 faults, 1 warning.")
    assert sign in output


def test_what_a_template_cannot_carry_is_a_warning(tmp_path):
    template = "{% for m in messages if m.role != 'tool' %}{{ m.content }}<|im_end|>{% endfor %}"
    output = CliRunner().invoke(command, [f"--model={tiny_model(tmp_path, template=template)}"]).output
    assert "warning  its template shows no tool results" in output


@pytest.mark.parametrize("names", [["m"], ["other", "m"]])
def test_model_picks_a_table_of_the_file(tmp_path, names):
    tables = [
        f'[[models]]\nmodel = "{tiny_model(tmp_path / name)}"\nserved_model_name = "{name}"\n'
        for name in names
    ]
    (tmp_path / "fleet.toml").write_text("".join(tables))
    result = CliRunner().invoke(command, [f"--config={tmp_path / 'fleet.toml'}", "--model=m"])
    assert result.exit_code == 0
    assert [line for line in result.output.splitlines() if line.startswith("Model")] == [
        f"Model {tmp_path / 'm'}"
    ]


def test_an_upstream_that_would_stop_the_router(tmp_path):
    (tmp_path / "fleet.toml").write_text(
        '[[models]]\nserved_model_name = "m"\nupstream = ["ftp://127.0.0.1"]\n'
    )
    result = CliRunner().invoke(command, [f"--config={tmp_path / 'fleet.toml'}"])
    assert result.exit_code != 0 and "upstream: each value must be a URL" in str(result.exception)


@pytest.mark.parametrize(
    ("has_pod", "last_line"), [(True, "0 faults, 0 warnings."), (False, "1 fault, 0 warnings.")]
)
def test_a_services_pods_are_waited_for(cluster, monkeypatch, has_pod, last_line):
    worker = cluster.add_worker()

    async def watch(self):
        await asyncio.sleep(0.1)
        self._on_answer([Place("127.0.0.1", worker.port)] if has_pod else [])

    monkeypatch.setattr("warmroute.fleet.discovery.kubernetes.PodWatch._keep_watching", watch)
    arguments = [f"--model={cluster.settings.model}", "--served-model-name=sim"]
    output = CliRunner().invoke(command, [*arguments, "--worker=k8s+http://vllm.models:8000"]).output
    assert output.splitlines()[-1] == last_line
    assert (f"Worker {worker.url}" in output) == has_pod
