"""The command line and environment that set vLLM up for the router."""

import json
import os
import shutil
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from warmroute.cli.options import to_flags
from warmroute.errors import SetupError
from warmroute.loopback import is_loopback
from warmroute.settings import RenderSettings, WorkerSettings
from warmroute_workers.vllm import addon, connectors, cpu_tier, lease_check, state_models
from warmroute_workers.vllm.connectors import Moves
from warmroute_workers.vllm.flags import VllmFlags
from warmroute_workers.vllm.install import Vllm
from warmroute_workers.vllm.parsers import Parsers

_ADDON_MODULE = "warmroute_addon"
_SHARED_WITH_ROUTER = (
    "--model",
    "--revision",
    "--tokenizer",
    "--chat-template",
    "--default-chat-template-kwargs",
    "--served-model-name",
    "--host",
    "--port",
)
_SPANS_MACHINES = ("--nnodes", "--data-parallel-address", "--distributed-executor-backend")
# From 0.36, vLLM ignores the router's ids without this flag. Earlier versions refuse to start with it.
ACCEPT_IDS = "--enable-prompt-token-ids"
_NO_MOVES = Moves()
_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Otherwise vLLM's processes talk over the machine's outward address, without authentication.
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_CPU_BLOCK_TOKENS = 32  # the least that the CPU kernels take


class Model(NamedTuple):
    """What the model's files decide."""

    config: dict[str, Any]  # config.json
    template: str | None  # the text that --chat-template stands for
    parsers: Parsers


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]

    @property
    def flags(self) -> VllmFlags:
        """All that follows `vllm serve MODEL`."""
        return VllmFlags(self.command[3:])

    @property
    def boot_id(self) -> str:
        return self.environment[addon.BOOT_ID_VARIABLE]


def refuse_our_flags(flags: VllmFlags) -> None:
    """Refuses flags that the router must get too, and that would go to vLLM alone after the `--`."""
    for name in _SHARED_WITH_ROUTER:
        if flags.decides(name):
            raise SetupError(f"{name} is a flag of warmroute's own: give it before the --")


def refuse_open_port(worker: WorkerSettings, flags: VllmFlags) -> None:
    """Whoever reaches a worker gets past the router's keys and limits, and into every tenant's cache."""
    if not (_is_guarded(worker, flags) or worker.allow_unauthenticated):
        raise SetupError(
            f"host {worker.host!r} is beyond loopback and no key is set: give --worker-api-key, here and to "
            "the router, or --allow-unauthenticated to let in anyone who can reach the port"
        )


def _is_guarded(worker: WorkerSettings, flags: VllmFlags) -> bool:
    has_key = worker.worker_api_key or flags.decides("--api-key") or os.environ.get("VLLM_API_KEY")
    return bool(has_key) or is_loopback(worker.host)


def cpu_threads(workers: int) -> str:
    """Each worker's share of the cores, since threads that compete for a core slow vLLM down severalfold."""
    return str(min(max(len(os.sched_getaffinity(0)) // workers, 1), 8))


def prepare(
    vllm: Vllm,
    render: RenderSettings,
    worker: WorkerSettings,
    flags: VllmFlags,
    *,
    model: Model,
    folder: Path,
    known_flags: Collection[str],
    moves: Moves = _NO_MOVES,
) -> Launch:
    """`folder` gets files and sockets. `known_flags` are those that this vLLM takes."""
    # A copy on PYTHONPATH needs no installation, and shows vLLM nothing else of our environment.
    shutil.copy(addon.__file__, folder / f"{_ADDON_MODULE}.py")
    shutil.copy(cpu_tier.__file__, folder / f"{connectors.CPU_TIER_MODULE}.py")
    shutil.copy(lease_check.__file__, folder / f"{addon.LEASE_CHECK_MODULE}.py")
    boot_id = uuid.uuid4().hex
    transfer = connectors.transfer_config(moves, boot_id, vllm.on_cpu)
    defaults = {
        "--host": worker.host,
        "--port": str(worker.port),
        **_render_flags(render, model.template, folder),
        **_parser_flags(model.parsers),
        "--enable-prefix-caching": "",
        "--enable-prompt-tokens-details": "",
        "--kv-events-config": _events_config(worker.events_port, flags.ranks, folder),
        **({connectors.FLAG: json.dumps(transfer)} if transfer else {}),
        "--allowed-media-domains": "none.invalid",  # the router downloads media, and sends their data
        "--scheduling-policy": "priority",  # requests of one priority are still served in their order
        "--disable-uvicorn-access-log": "",  # the router logs each request, and probes every second
        **(_cpu_flags(model) if vllm.on_cpu else {}),
    }
    if ACCEPT_IDS in known_flags:
        defaults[ACCEPT_IDS] = ""
    if state_models.MATCH_UNIT in known_flags:
        block_tokens = _CPU_BLOCK_TOKENS if vllm.on_cpu else None
        defaults |= state_models.match_unit_flags(model.config, flags, block_tokens)
    command = [str(vllm.command), "serve", render.model, f"--middleware={_ADDON_MODULE}.Addon"]
    for name, value in defaults.items():
        if not flags.decides(name):
            command += [name, value] if value else [name]
    environment = _environment(vllm, render, worker, flags, folder) | {addon.BOOT_ID_VARIABLE: boot_id}
    environment |= connectors.side_channels(moves, worker.host, flags.ranks)
    network = _network_defaults(transfer or connectors.given_config(flags), environment, flags, vllm.on_cpu)
    # NIXL hands a recurrent state over only in this layout, which vLLM chooses by itself only on a CPU.
    state_layout = {addon.STATE_LAYOUT_VARIABLE: "DS"} if moves.role else {}
    return Launch([*command, *flags.arguments], network | state_layout | environment)


def _render_flags(render: RenderSettings, template: str | None, folder: Path) -> dict[str, str]:
    arguments = render.default_chat_template_kwargs
    values = {
        "--revision": render.revision,
        "--tokenizer": render.tokenizer,
        "--served-model-name": render.served_name,
        "--default-chat-template-kwargs": json.dumps(arguments) if arguments else None,
    }
    if template is not None:
        path = folder / "chat_template.jinja"
        path.write_text(template, encoding="utf-8")
        values["--chat-template"] = str(path)
    switches = {
        "--trust-remote-code": render.trust_remote_code,
        "--trust-request-chat-template": render.trust_request_chat_template,
    }
    return {name: value for name, value in values.items() if value} | {
        name: "" for name, wanted in switches.items() if wanted
    }


def _parser_flags(parsers: Parsers) -> dict[str, str]:
    flags = {"--reasoning-parser": parsers.reasoning} if parsers.reasoning else {}
    if parsers.tools:
        flags |= {"--enable-auto-tool-choice": "", "--tool-call-parser": parsers.tools}
    return flags


def _cpu_flags(model: Model) -> dict[str, str]:
    return {
        # Without hardware for it, bfloat16 is five times slower.
        "--dtype": "bfloat16" if state_models.needs_bfloat16_on_cpu(model.config) else "float32",
        "--enforce-eager": "",
        "--block-size": str(_CPU_BLOCK_TOKENS),
        "--max-num-seqs": "16",
        "--max-model-len": "auto",
        "--kv-cache-memory-bytes": "1G",  # or it takes nearly all of the machine's memory
    }


def _events_config(port: int | None, ranks: int, folder: Path) -> str:
    if port is None:
        # vLLM gives each rank a socket of its own only if the endpoint has "tcp" or "inproc" in it.
        live, replay = f"ipc://{folder}/events.inproc", f"ipc://{folder}/replay.inproc"
    else:
        live, replay = f"tcp://*:{port}", f"tcp://*:{port + ranks}"  # rank r adds r to both
    return json.dumps(
        {"enable_kv_cache_events": True, "topic": "kv", "endpoint": live, "replay_endpoint": replay}
    )


def _network_defaults(
    transfer: connectors.JsonObject | None, environment: dict[str, str], flags: VllmFlags, on_cpu: bool
) -> dict[str, str]:
    if any(map(flags.decides, _SPANS_MACHINES)):
        return {}
    if transfer is None:
        return _LOOPBACK
    if not connectors.is_known(transfer):
        return {}
    return _LOOPBACK | connectors.transport_defaults(transfer, environment, on_cpu)


def _may_load_adapters(worker: WorkerSettings, flags: VllmFlags) -> bool:
    """vLLM's route for loading adapters reads any path, so it needs a key or loopback to guard it.

    With that route and several HTTP servers, vLLM refuses to start.
    """
    servers = flags.number("--api-server-count", flags.ranks)
    return "--enable-lora" in flags.names and _is_guarded(worker, flags) and servers == 1


def _environment(
    vllm: Vllm, render: RenderSettings, worker: WorkerSettings, flags: VllmFlags, folder: Path
) -> dict[str, str]:
    defaults = dict(_NO_TELEMETRY)
    if _may_load_adapters(worker, flags):
        defaults["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    # The add-on gets the final settings as flags, so it must not read WARMROUTE_* variables again.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARMROUTE_")}
    if vllm.on_cpu:
        defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": cpu_threads(2)}
        defaults["TORCHDYNAMO_DISABLE"] = "1"
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start takes a minute longer
    environment = defaults | inherited
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), inherited.get("PYTHONPATH")]))
    # vLLM runs tools of its environment, such as ninja, by name.
    environment["PATH"] = os.pathsep.join([str(vllm.command.parent), inherited.get("PATH", os.defpath)])
    version_command = [*addon.VERSION_COMMAND, *to_flags(render, RenderSettings)]
    environment[addon.VERSION_COMMAND_VARIABLE] = json.dumps(version_command)
    if worker.worker_api_key:
        environment["VLLM_API_KEY"] = worker.worker_api_key
    return environment
