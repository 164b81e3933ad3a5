"""One router process, from its first socket to its last reply."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Callable

import uvloop

from warmroute.errors import SetupError
from warmroute.fleet.worker import WorkerState
from warmroute.gateway.dispatch import Dispatcher
from warmroute.gateway.gauges import StateCollector
from warmroute.gateway.handlers.process_answers import process_answers
from warmroute.gateway.http.connections import Connections
from warmroute.gateway.process.ipc import ProcessGroup
from warmroute.gateway.request_log import RequestLog
from warmroute.gateway.state import Gateway, load_renderers
from warmroute.prompt.renderer import Renderer
from warmroute.settings import ServerSettings, Settings
from warmroute.storage.rows import Caller

_log = logging.getLogger(__name__)

_FIRST_PROBE_S = 3.0
_MULTI_PROCESS_FIRST_PROBE_S = 10.0


def serve(
    read_settings: Callable[[], Settings],
    settings: Settings,
    sockets: list[socket.socket],
    processes: ProcessGroup,
) -> None:
    """Returns once SIGTERM or SIGINT has drained the router."""
    tls = _tls_context(settings.server)
    renderers = load_renderers(settings, set())
    _tune_process()
    uvloop.run(_run(Gateway(settings, read_settings, processes), renderers, sockets, tls))


async def _run(
    gateway: Gateway, renderers: dict[str, Renderer], sockets: list[socket.socket], tls: ssl.SSLContext | None
) -> None:
    stop, hurry = _handle_signals(gateway)
    async with contextlib.AsyncExitStack() as stack:
        tracer = None
        if endpoint := gateway.settings.server.otlp_endpoint:
            from warmroute.gateway.telemetry.tracing import Tracer

            tracer = Tracer(endpoint)
            stack.callback(tracer.close)
        stack.push_async_callback(gateway.close)
        await gateway.start(renderers)
        request_log = RequestLog(gateway, tracer)
        stack.callback(request_log.flush)
        answers = process_answers(gateway).items()
        await gateway.processes.start({topic: request_log.up_to_date(answer) for topic, answer in answers})
        stack.push_async_callback(gateway.processes.close)
        await gateway.agree_on_keys()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # blocked while the model loaded
        await _await_first_probes(gateway, stop)
        connections = Connections(lambda: gateway.settings.server.max_connections)
        gateway.metrics.registry.register(StateCollector(gateway, connections))
        connections.listen(sockets, Dispatcher(gateway, request_log, connections), tls)
        stack.push_async_callback(connections.close)
        await stop.wait()
        _log.info("draining %d open requests", gateway.drain.open_count)
        connections.stop_listening()
        await gateway.drain.run(gateway.settings.server.drain_timeout_s, hurry)


def _handle_signals(gateway: Gateway) -> tuple[asyncio.Event, asyncio.Event]:
    """A second Ctrl-C cuts the drain short."""
    loop, stop, hurry = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: (hurry if stop.is_set() else stop).set())
    loop.add_signal_handler(
        signal.SIGHUP, gateway.reload_soon, Caller(actor="SIGHUP") if gateway.processes.number == 0 else None
    )
    return stop, hurry


async def _await_first_probes(gateway: Gateway, stop: asyncio.Event) -> None:
    """Waits briefly for running workers to be verified, since until then every request would be refused."""
    loop, pools = asyncio.get_running_loop(), gateway.catalog.pools.values()
    end_s = loop.time() + (_MULTI_PROCESS_FIRST_PROBE_S if gateway.processes.count > 1 else _FIRST_PROBE_S)
    while loop.time() < end_s and not stop.is_set():
        await asyncio.sleep(0.02)
        if all(
            worker.state is not WorkerState.STARTING
            for pool in pools
            for worker in pool.fleet.workers.values()
        ):
            return


def _tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        if settings.tls_key:
            raise SetupError("tls_key is set without tls_cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=lambda: b"")
    except OSError as error:
        raise SetupError(f"tls_cert and tls_key cannot be loaded: {error.strerror or error}") from None
    return context


def _tune_process() -> None:
    # Each stream takes two sockets, and the usual soft limit is 1,024.
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, 1 << 20)), hard_limit))
    # The event loop waits this long for a rendering thread to let go of the interpreter, at every wake-up.
    sys.setswitchinterval(0.0005)
    # Keeps the garbage collector from walking the vocabulary, and from running many times in a big request.
    gc.freeze()
    gc.set_threshold(20_000, 5, 2)
