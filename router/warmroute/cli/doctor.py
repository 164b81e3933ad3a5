"""`warmroute doctor`: what the router would make of a model's files and workers, in plain words."""

import asyncio
import os
from importlib.metadata import version
from typing import Any

import click
import msgspec

from warmroute.cli.help import Command
from warmroute.cli.options import settings_options
from warmroute.config import load_section, load_settings, variable_name
from warmroute.errors import RequestError, SetupError
from warmroute.fleet.client.probe import ProbeError, Prober, one_line
from warmroute.fleet.discovery.roster import Entry, Roster
from warmroute.fleet.engines.detect import read_info
from warmroute.fleet.engines.info import WorkerInfo
from warmroute.fleet.served_model import ModelLearner, load_workers_renderer
from warmroute.fleet.verify.cache_check import check_cache
from warmroute.fleet.verify.uniformity import mixed_settings, other_models
from warmroute.fleet.verify.verification import GREETING, Finding, Level, Verdict, Verifier
from warmroute.gateway.models.catalog import check_catalog
from warmroute.prompt.renderer import Renderer
from warmroute.request import PromptMode
from warmroute.settings import ModelSettings

_COLOURS = {Level.OK: "green", Level.WARNING: "yellow", Level.FAULT: "red"}


class _Report(msgspec.Struct):
    subject: str
    findings: list[Finding] = []
    verified: tuple[WorkerInfo, Verdict] | None = None


@click.command("doctor", cls=Command, epilog="doctor --worker http://gpu1:8000\ndoctor --model Qwen/Qwen3-8B")
@settings_options(ModelSettings)
def command(**flags: Any) -> None:
    """Check model files and workers.

    Without --model, it asks the workers which model they run.

    Exits with 1 on a fault: something that would keep the router from starting, or a worker from traffic.
    """
    levels: list[Level] = []
    for settings in _chosen_models(flags):
        for report in asyncio.run(_examine(settings)):
            click.secho(report.subject, bold=True)
            for finding in report.findings:
                click.echo(
                    f"  {click.style(finding.level.ljust(7), _COLOURS[finding.level])}  {finding.text}"
                )
                levels.append(finding.level)
    faults, warnings = levels.count(Level.FAULT), levels.count(Level.WARNING)
    click.echo(f"{_counted(faults, 'fault')}, {_counted(warnings, 'warning')}.")
    if faults:
        raise SystemExit(1)


def _chosen_models(flags: dict[str, Any]) -> list[ModelSettings]:
    """--model picks a [[models]] table, as it does for `render` and `worker`."""
    if flags.get("model") or os.environ.get(variable_name("model")):
        return [load_section(ModelSettings, flags)]
    settings = load_settings(flags, ModelLearner(waits=False))
    check_catalog(settings)
    return settings.models


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


async def _examine(settings: ModelSettings) -> list[_Report]:
    subject = f"Model {settings.model}"
    try:
        roster = Roster(settings)
        renderer = await asyncio.to_thread(load_workers_renderer, settings)
    except SetupError as error:
        return [_Report(subject, [Finding(Level.FAULT, str(error))])]
    await roster.resolve_once()
    verifier = Verifier(renderer)
    workers = await asyncio.gather(
        *(_examine_worker(entry, settings, verifier) for entry in roster.members().values())
    )
    names = [
        _Report(f"Worker {name}", [Finding(Level.FAULT, "the name has no address")])
        for name in roster.names_without_address()
    ]
    return [_Report(subject, _examine_model(renderer)), *workers, *names, *_compare(workers)]


def _examine_model(renderer: Renderer) -> list[Finding]:
    checkpoint = renderer.checkpoint
    findings = [
        Finding(
            Level.OK, f"warmroute {version('warmroute')} gives it render_version {renderer.render_version}"
        ),
        Finding(Level.OK, f"its vocabulary has {checkpoint.vocabulary.size} tokens"),
        Finding(Level.OK, f"replies stop at ids {', '.join(map(str, renderer.stop_ids))}")
        if renderer.stop_ids
        else Finding(Level.WARNING, "its files name no eos_token_id, so replies may run to max_tokens"),
    ]
    if commit := checkpoint.files.commit:
        findings.append(Finding(Level.OK, f"its files are those of commit {commit}"))
    try:
        prompt = renderer.render(GREETING)
    except RequestError as error:
        if renderer.can_chat:
            return [*findings, Finding(Level.FAULT, f"it cannot render a greeting: {error.message}")]
        text = f"it serves completions and embeddings only. {renderer.why_no_chat()}"
        return [*findings, Finding(Level.WARNING, text)]
    who = "the router (ids mode)" if prompt.mode is PromptMode.IDS else "the workers (worker mode)"
    findings.append(Finding(Level.OK, f"conversations are rendered by {who}"))
    gaps = [f"its template {gap}" for gap in renderer.gaps()]
    return findings + [Finding(Level.WARNING, text) for text in (*renderer.misfits(), *gaps)]


async def _examine_worker(entry: Entry, settings: ModelSettings, verifier: Verifier) -> _Report:
    report = _Report(f"Worker {entry.address.url}")
    prober = Prober(entry.address, entry.address.authorization(settings.worker_api_key))
    timeout_s = 2 * settings.stall_timeout_s
    try:
        health = await prober.ask("/health")
        if health.status != 200 and not health.is_refusal:
            raise ProbeError(health.describe())
        info = await read_info(prober, settings, entry.events)
        report.findings += _introduce(info)
        if entry.prefill_only and not (info.add_on and info.add_on.role in ("prefill", "both")):
            text = "it is listed as a prefill worker but hands no KV over; start it with --role prefill"
            report.findings.append(Finding(Level.FAULT, text))
        verdict = await verifier.verify(prober, info, timeout_s=timeout_s, thorough=True)
        report.findings += verdict.findings
        if verdict.trial and not verdict.fault:
            report.verified = (info, verdict)
            for rank in info.ranks:
                report.findings += await check_cache(
                    prober, info, verdict.trial, rank, timeout_s, verifier.engine_for(info)
                )
    except ProbeError as error:
        report.findings.append(Finding(Level.FAULT, str(error)))
    finally:
        prober.close()
    return report


def _introduce(info: WorkerInfo) -> list[Finding]:
    engine = f"{info.engine} {info.engine_version or 'of an unknown version'}"
    if info.add_on and info.add_on.simulated:
        engine = "a simulated engine"
    context = f"a context of {info.model.context_tokens or 'unknown'} tokens"
    lines = [f"{engine} serves {info.model.name} with {context}"]
    if info.cache.is_reported:
        each = f" on each of {len(info.ranks)} ranks" if len(info.ranks) > 1 else ""
        lines.append(
            f"it caches {info.cache.capacity_blocks} blocks of {info.cache.block_tokens} tokens{each}"
        )
    if info.parsers and info.parsers.tool:
        lines.append(f"its tool parser is {info.parsers.tool}")
    if info.parsers and info.parsers.reasoning:
        lines.append(f"its reasoning parser is {info.parsers.reasoning}")
    return [Finding(Level.OK, one_line(line)) for line in lines]


def _compare(reports: list[_Report]) -> list[_Report]:
    verified = {report.subject: report.verified for report in reports if report.verified}
    objections = other_models({subject: info for subject, (info, _) in verified.items()})
    findings = [Finding(Level.FAULT, f"{subject}: {text}") for subject, text in objections.items()]
    findings += [Finding(Level.WARNING, text) for text in mixed_settings(list(verified.values()))]
    return [_Report("Fleet", findings)] if findings else []
