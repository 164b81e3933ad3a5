"""`warmroute worker`"""

import asyncio
import math
import os
import signal
import sys
from typing import Any

import click
import msgspec
import uvloop

from warmroute.cli.help import Command
from warmroute.cli.options import load_section, settings_options
from warmroute.prompt.renderer import Renderer, load_renderer
from warmroute.settings import EngineSettings, RenderSettings, WorkerSettings
from warmroute_workers.children import Child, interrupt_on_signals, stop
from warmroute_workers.network import claim_ports, http_url, private_folder
from warmroute_workers.sim.server.options import SimOptions, with_flags
from warmroute_workers.sim.server.worker import serving
from warmroute_workers.vllm import connectors, launch
from warmroute_workers.vllm.connectors import Moves
from warmroute_workers.vllm.flags import VllmFlags
from warmroute_workers.vllm.install import find_vllm, provide_nixl
from warmroute_workers.vllm.known_flags import known_flags
from warmroute_workers.vllm.parsers import Parsers, choose_parsers, overridden
from warmroute_workers.vllm.state_models import MATCH_UNIT


@click.command(
    "worker", cls=Command, epilog="worker --model Qwen/Qwen3-8B --port 8001 -- --max-model-len 32768"
)
@settings_options(RenderSettings, WorkerSettings, EngineSettings)
@click.argument("vllm_flags", nargs=-1, type=click.UNPROCESSED, metavar="[-- VLLM FLAGS]")
def command(vllm_flags: tuple[str, ...], **given: Any) -> None:
    """Run one worker, set up for the router.

    Give it the router's rendering settings. Flags after -- go to `vllm serve` and beat our defaults.
    """
    render, worker = load_section(RenderSettings, given), load_section(WorkerSettings, given)
    # A worker renders next to nothing, so it does without the time and memory that speed would cost.
    render = msgspec.structs.replace(render, fast_engines=False)
    engine, flags = load_section(EngineSettings, given), VllmFlags(vllm_flags)
    launch.refuse_our_flags(flags)
    launch.refuse_open_port(worker, flags)
    moves = Moves(engine.cpu_tier_gib, engine.peer_pull, worker.role)
    connectors.refuse_conflicts(moves, flags)
    engine.tool_call_parser = flags.text("--tool-call-parser") or engine.tool_call_parser
    engine.reasoning_parser = flags.text("--reasoning-parser") or engine.reasoning_parser
    interrupt_on_signals()
    try:
        if engine.engine == "sim":
            uvloop.run(_simulate(load_renderer(render), _sim_options(worker, engine, flags), worker))
        else:
            sys.exit(_run_vllm(render, worker, engine, flags, moves))
    except KeyboardInterrupt:
        pass


def _say(message: str) -> None:
    click.echo(message, err=True)


def _sim_options(worker: WorkerSettings, engine: EngineSettings, flags: VllmFlags) -> SimOptions:
    parsers = overridden(Parsers("sim", "sim"), engine.tool_call_parser, engine.reasoning_parser)
    options = SimOptions(
        time_scale=engine.time_scale,
        api_key=worker.worker_api_key or os.environ.get("VLLM_API_KEY"),
        events_port=worker.events_port,
        tool_parser=parsers.tools,
        reasoning_parser=parsers.reasoning,
        cpu_tier_bytes=math.ceil(engine.cpu_tier_gib * connectors.GIB) if engine.cpu_tier_gib else None,
        peer_pull=engine.peer_pull,
        role=worker.role,
    )
    options, ignored = with_flags(options, flags)
    if ignored:
        _say(f"The simulation ignores {', '.join(ignored)}.")
    return options


async def _simulate(renderer: Renderer, options: SimOptions, worker: WorkerSettings) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with serving(renderer, options, worker.host, worker.port) as url:
        _say(f"Simulated worker at {url}. No model runs: its replies are filler.")
        await stopping.wait()


def _run_vllm(
    render: RenderSettings, worker: WorkerSettings, engine: EngineSettings, flags: VllmFlags, moves: Moves
) -> int:
    # Whatever can fail quickly does so before vLLM's slow start.
    [port] = claim_ports(worker.host, [worker.port])
    worker = msgspec.structs.replace(worker, port=port)
    model = _read_model(render, engine)
    stop_timeout_s = flags.stop_timeout_s
    vllm = find_vllm(engine.vllm, _say)
    moves = connectors.with_tier(moves, vllm.on_cpu)
    connectors.check_room(moves, flags.local_ranks)
    if moves.needs_nixl:
        provide_nixl(vllm, _say)
    if not (its_flags := known_flags(vllm.command)):
        _say(
            f"`{vllm.command} serve --help=all` lists no flags, so it gets none that vary by version. "
            f"From vLLM 0.36, add {launch.ACCEPT_IDS} after the --."
        )
    with private_folder() as folder:
        prepared = launch.prepare(
            vllm,
            render,
            worker,
            flags,
            model=model,
            folder=folder,
            known_flags=its_flags,
            moves=moves,
        )
        _say(
            f"Starting {vllm.command} at {http_url(worker.host, port)}, with tool-call parser "
            f"{model.parsers.tools or 'none'} and reasoning parser {model.parsers.reasoning or 'none'}."
        )
        if unit := prepared.flags.text(MATCH_UNIT):
            _say(f"Its cache can hit every {unit} tokens, also inside a block ({MATCH_UNIT}).")
        for line in connectors.notices(moves, prepared.environment):
            _say(line)
        child = Child(prepared.command, prepared.environment)
        try:
            return child.wait()
        finally:
            stop([child], stop_timeout_s)
            connectors.remove_tiers(prepared.boot_id)


def _read_model(render: RenderSettings, engine: EngineSettings) -> launch.Model:
    renderer = load_renderer(render)
    parsers, caveats = choose_parsers(renderer, engine.tool_call_parser, engine.reasoning_parser)
    for caveat in caveats:
        _say(caveat)
    return launch.Model(renderer.checkpoint.config, renderer.server_template, parsers)
