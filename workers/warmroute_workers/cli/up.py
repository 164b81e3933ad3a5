"""`warmroute up`"""

import contextlib
import json
import os
import secrets
import shlex
from collections.abc import Iterator
from typing import Annotated, Any

import click
import msgspec

from warmroute.cli.help import Command
from warmroute.cli.options import load_section, settings_options
from warmroute.config import flag_name, load_settings
from warmroute.prompt.renderer import load_renderer
from warmroute.settings import (
    EngineSettings,
    ModelSettings,
    RenderSettings,
    ServerSettings,
    Settings,
    UpSettings,
)
from warmroute.tenants.access import check_exposure
from warmroute_workers.children import interrupt_on_signals
from warmroute_workers.local_fleet import LocalFleet, say
from warmroute_workers.network import claim_ports, free_run_of_ports, http_url
from warmroute_workers.traffic import Traffic
from warmroute_workers.vllm import connectors, gpus, launch
from warmroute_workers.vllm.connectors import Moves
from warmroute_workers.vllm.flags import VllmFlags
from warmroute_workers.vllm.install import find_vllm, provide_nixl
from warmroute_workers.vllm.parsers import choose_parsers

_DEFAULT_WORKERS = 2


class _UpModel(ModelSettings, kw_only=True):
    model: Annotated[str, msgspec.Meta(description="A hub id, a folder or a .gguf file.")] = (
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    )


@click.command("up", cls=Command, epilog="up --model Qwen/Qwen3-8B --workers 2\nup --engine sim --traffic")
@settings_options(UpSettings, EngineSettings, _UpModel, ServerSettings)
@click.argument("vllm_flags", nargs=-1, type=click.UNPROCESSED, metavar="[-- VLLM FLAGS]")
def command(vllm_flags: tuple[str, ...], **given: Any) -> None:
    """Run a router and its workers on this machine, each worker on its own GPUs.

    It takes all the settings of `serve`. Flags after -- go to each worker's `vllm serve`.
    """
    interrupt_on_signals()
    try:
        _run(given, VllmFlags(vllm_flags))
    except KeyboardInterrupt:
        say("Stopped.")


def _run(given: dict[str, Any], flags: VllmFlags) -> None:
    model = load_section(_UpModel, given)
    up, engine = load_section(UpSettings, given), load_section(EngineSettings, given)
    given["model"] = model.model
    # Whatever can fail quickly does so before the workers' slow start.
    settings = load_settings(given)
    server = settings.server
    check_exposure(settings)
    launch.refuse_our_flags(flags)
    is_split = bool(up.prefill_workers or model.prefill_worker)
    moves = Moves(engine.cpu_tier_gib, engine.peer_pull, "decode" if is_split else None)
    connectors.refuse_conflicts(moves, flags)
    [server.port] = claim_ports(server.host, [server.port])
    say(f"Reading {model.model}")
    _check_model(model, engine, flags)
    environments = _worker_environments(engine, up, flags, moves)
    decoders = len(environments) - up.prefill_workers
    roles = [moves.role] * decoders + ["prefill"] * up.prefill_workers
    ports = free_run_of_ports("127.0.0.1", len(environments))
    urls = [http_url("127.0.0.1", port) for port in ports]
    if key := model.worker_api_key:  # not on a command line, which other users can read
        os.environ["WARMROUTE_WORKER_API_KEY"] = key
    with LocalFleet(
        worker_stop_timeout_s=flags.stop_timeout_s, router_stop_timeout_s=server.drain_timeout_s
    ) as fleet:
        common = ["worker", *_as_child_flags(given, RenderSettings, EngineSettings), "--host=127.0.0.1"]
        for port, url, role, environment in zip(ports, urls, roles, environments, strict=True):
            own = [f"--port={port}", *([f"--role={role}"] if role else [])]
            fleet.start_worker([*common, *own, "--", *flags.arguments], url, environment, role)
        fleet.wait_for_workers()
        given |= {
            "port": server.port,
            "worker": (*urls[:decoders], *model.worker),
            "prefill_worker": (*urls[decoders:], *model.prefill_worker),
        }
        if up.traffic and server.log_level == "info" and not given["log_level"]:
            given["log_level"] = "warning"  # a line for each request would bury the welcome
        router_url = http_url(server.host, server.port, "https" if server.tls_cert else "http")
        key = _any_key(settings)
        needs_key = bool(key or settings.tenants or server.database or server.jwt)
        if up.traffic and needs_key and not key:  # a database holds only digests of its keys
            key = os.environ["WARMROUTE_API_KEY"] = secrets.token_urlsafe()
        fleet.start_router(["serve", *_as_child_flags(given, ModelSettings, ServerSettings)], router_url)
        if server.database and not server.admin_key:
            say("With --database every request needs a key. To make keys at /admin/keys, add --admin-key.")
        say(_welcome(router_url, model.served_name, needs_key=needs_key, simulated=engine.engine == "sim"))
        with Traffic(router_url, model.served_name, key) if up.traffic else contextlib.nullcontext():
            fleet.watch()


def _check_model(model: ModelSettings, engine: EngineSettings, flags: VllmFlags) -> None:
    renderer = load_renderer(msgspec.structs.replace(model, fast_engines=False))
    if engine.engine == "vllm":  # each worker says the same, but only in its log
        tool_choice = flags.text("--tool-call-parser") or engine.tool_call_parser
        reasoning_choice = flags.text("--reasoning-parser") or engine.reasoning_parser
        for caveat in choose_parsers(renderer, tool_choice, reasoning_choice)[1]:
            say(caveat)


def _any_key(settings: Settings) -> str | None:
    return next(
        iter(settings.server.api_key or [key for tenant in settings.tenants for key in tenant.keys or ()]),
        None,
    )


def _welcome(url: str, model: str, *, needs_key: bool, simulated: bool) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 64}
    headers = "-H 'Content-Type: application/json'" + ' -H "Authorization: Bearer $API_KEY"' * needs_key
    chat_url = shlex.quote(f"{url}/v1/chat/completions")
    return (
        f"\nReady at {url}{'. The workers are simulated, so replies are filler' * simulated}. Try:\n\n"
        f"curl -i {chat_url} {headers} -d {shlex.quote(json.dumps(body))}\n\n"
        f"Watch it at {url}/status. Ctrl-C stops everything.\n"
    )


def _worker_environments(
    engine: EngineSettings, up: UpSettings, flags: VllmFlags, moves: Moves
) -> list[dict[str, str]]:
    """One for each worker to start, prefill workers last."""
    wanted = (up.workers or _DEFAULT_WORKERS) + up.prefill_workers
    if engine.engine == "sim":
        return [{}] * wanted
    vllm = find_vllm(engine.vllm, say)
    if vllm.on_cpu:
        threads = os.environ.get("OMP_NUM_THREADS") or launch.cpu_threads(wanted)
        environments = [{"OMP_NUM_THREADS": threads}] * wanted
    else:
        visible = gpus.visible_gpus()
        if up.workers is None and len(visible) // flags.gpu_count == 1 + up.prefill_workers:
            say(
                "There are GPUs for one worker only"
                + ", beside the prefill workers" * bool(up.prefill_workers)
                + "."
            )
            wanted = 1 + up.prefill_workers
        environments = gpus.share_out(visible, wanted, flags.gpu_count)
    connectors.check_room(connectors.with_tier(moves, vllm.on_cpu), wanted * flags.local_ranks)
    if moves.needs_nixl:
        provide_nixl(vllm, say)
    return environments


def _as_child_flags(given: dict[str, Any], *sections: type[msgspec.Struct]) -> Iterator[str]:
    """Our own flags again. The child reads the same variables and file, so it comes to the same settings."""
    for name in ("config", *(name for section in sections for name in section.__struct_fields__)):
        value, flag = given.get(name), flag_name(name)
        if isinstance(value, bool):
            yield flag if value else f"--no-{flag[2:]}"
        elif value is not None:
            yield from (f"{flag}={each}" for each in (value if isinstance(value, tuple) else [value]))
