"""Puts a simulated worker together and serves it."""

import contextlib
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from warmroute.errors import SetupError
from warmroute.prompt.renderer import Renderer
from warmroute.routing.cache.groups import CacheLayout
from warmroute_workers.network import http_url, private_folder
from warmroute_workers.sim.block_needs import BlockNeeds
from warmroute_workers.sim.engine import Engine
from warmroute_workers.sim.layouts import parse_layout
from warmroute_workers.sim.server.adapters import Adapters
from warmroute_workers.sim.server.connector import Connector
from warmroute_workers.sim.server.generation import Generation
from warmroute_workers.sim.server.options import SimOptions
from warmroute_workers.sim.server.planner import Planner
from warmroute_workers.sim.server.prompts import vocabulary_size
from warmroute_workers.sim.server.publisher import Publisher
from warmroute_workers.sim.server.rank import Rank
from warmroute_workers.sim.server.routes import Routes
from warmroute_workers.sim.server.script import Control
from warmroute_workers.sim.server.side_channel import listen
from warmroute_workers.sim.server.writer import Writer

_CACHE_TOKENS = 448_000  # about what an 8B model leaves of an H100
_UNSTATED_CONTEXT_TOKENS = 131_072
_UNSTATED_KV_TOKEN_BYTES = 16_384
_KEEP_ALIVE_S = 5.0  # as in vLLM


@contextlib.asynccontextmanager
async def serving(
    renderer: Renderer, options: SimOptions, host: str = "127.0.0.1", port: int = 0
) -> AsyncIterator[str]:
    """Serves while the block runs, and gives the worker's URL. Open streams break at its end."""
    async with contextlib.AsyncExitStack() as stack:
        control = Control()
        unit = f",unit={options.match_unit_tokens}" if options.match_unit_tokens else ""
        layout = parse_layout(options.cache_layout + unit, options.block_tokens)
        block_count, context_tokens = _sizes(renderer, options, layout)
        token_bytes = options.kv_token_bytes or _kv_token_bytes(renderer)
        block_bytes = token_bytes * layout.block_tokens
        tier_bytes = options.cpu_tier_bytes or (2 * block_count * block_bytes if options.peer_pull else None)
        if tier_bytes and tier_bytes < block_bytes:
            raise SetupError(f"a CPU tier of {tier_bytes} bytes cannot hold one block of {block_bytes}")
        options = msgspec.structs.replace(
            options, kv_token_bytes=token_bytes, cpu_tier_bytes=tier_bytes, context_tokens=context_tokens
        )
        planner = Planner(
            writer=Writer(renderer, parses_reasoning=bool(options.reasoning_parser)),
            control=control,
            context_tokens=context_tokens,
            vocabulary_size=vocabulary_size(renderer),
            parses_tools=bool(options.tool_parser),
        )
        folder = stack.enter_context(private_folder())
        ranks = []
        for number in range(options.ranks):
            engine = Engine(
                layout,
                block_count=block_count,
                max_step_tokens=options.max_step_tokens,
                max_running=options.max_running,
                priority_policy=options.priority_policy,
                tier_blocks=(tier_bytes or 0) // block_bytes,
            )
            publisher = _publisher(options, number, host, f"ipc://{folder}") if options.events else None
            ranks.append(Rank(engine, publisher, options.time_scale, control.faults, control.pause))
            stack.callback(ranks[-1].close)
        generation = Generation(
            renderer=renderer,
            options=options,
            control=control,
            planner=planner,
            ranks=ranks,
            adapters=Adapters(renderer.settings.served_name, options.adapters),
        )
        if options.peer_pull or options.role:
            connectors = [
                Connector(rank, options, control.faults, renderer.settings.served_name) for rank in ranks
            ]
            first_port = await listen(stack, host, [connector.respond for connector in connectors])
            for number, connector in enumerate(connectors):
                connector.port = first_port + number
            generation.connectors = dict(zip(ranks, connectors, strict=True))
        yield await _listen(stack, Routes(generation).application(), host, port)


def _sizes(renderer: Renderer, options: SimOptions, layout: CacheLayout) -> tuple[int, int]:
    """The number of blocks and the context length, each fitted to the other unless it is given."""
    context_tokens = options.context_tokens or renderer.checkpoint.context_tokens or _UNSTATED_CONTEXT_TOKENS
    needs = BlockNeeds(layout, options.max_step_tokens)
    block_count = options.block_count or needs.peak_blocks(max(_CACHE_TOKENS, context_tokens)) + 1
    cache_tokens = needs.longest_request_tokens(block_count - 1)
    if not cache_tokens:
        raise SetupError(f"a cache of {block_count} blocks is too small for one request of this layout")
    if options.context_tokens and context_tokens > cache_tokens:
        raise SetupError(f"--max-model-len is {context_tokens}, but the cache holds {cache_tokens} tokens")
    return block_count, min(context_tokens, cache_tokens)


def _kv_token_bytes(renderer: Renderer) -> int:
    """Keys and values of every layer, in 16 bits."""
    config = renderer.checkpoint.config
    try:
        heads = config["num_attention_heads"]
        width = (config.get("head_dim") or config["hidden_size"] // heads) * (
            config.get("num_key_value_heads") or heads
        )
        return int(4 * config["num_hidden_layers"] * width)
    except KeyError:
        return _UNSTATED_KV_TOKEN_BYTES


def _publisher(options: SimOptions, rank: int, host: str, folder: str) -> Publisher:
    if options.events_port is None:
        return Publisher(rank, f"{folder}/events-{rank}", f"{folder}/replay-{rank}", options.replay_batches)
    port = options.events_port + rank
    address = host if host.startswith("127.") else "*"
    return Publisher(
        rank, f"tcp://{address}:{port}", f"tcp://{address}:{port + options.ranks}", options.replay_batches
    )


async def _listen(
    stack: contextlib.AsyncExitStack, application: web.Application, host: str, port: int
) -> str:
    runner = web.AppRunner(
        application,
        handler_cancellation=True,
        access_log=None,
        keepalive_timeout=_KEEP_ALIVE_S,
        shutdown_timeout=0.01,
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
    except OSError as error:
        raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return http_url(host, runner.addresses[0][1])
