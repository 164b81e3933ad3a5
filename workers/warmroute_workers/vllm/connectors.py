"""vLLM's KV connectors: a tier in host memory, pulls from peers, and hand-overs from prefill to decode."""

import json
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from warmroute.errors import SetupError
from warmroute.loopback import is_loopback
from warmroute_workers.network import free_run_of_ports
from warmroute_workers.vllm import addon, cpu_tier
from warmroute_workers.vllm.flags import VllmFlags

FLAG = "--kv-transfer-config"
CPU_TIER_MODULE = "warmroute_cpu_tier"
GIB = 2**30
_SHARED_MEMORY = Path("/dev/shm")
_ROLES = {"both": "kv_both", "prefill": "kv_producer", "decode": "kv_consumer"}
# Workers arrange a transfer over a side channel, and then move the bytes with NIXL.
_PULL_CHANNEL, _HAND_OVER_CHANNEL = "VLLM_P2P_SIDE_CHANNEL", "VLLM_NIXL_SIDE_CHANNEL"
# These connectors reach other machines through a side channel or not at all. So with them, vLLM's own
# processes can stay on loopback.
_KNOWN_CONNECTORS = {"OffloadingConnector", "SimpleCPUOffloadConnector", "NixlConnector"}
_WORKERS_PER_MACHINE = 8

JsonObject = dict[str, Any]


class Moves(NamedTuple):
    """The ways in which a worker is to move KV."""

    cpu_tier_gib: float | None = None
    peer_pull: bool = False
    role: str | None = None

    @property
    def needs_nixl(self) -> bool:
        return self.peer_pull or self.role is not None


def refuse_conflicts(moves: Moves, flags: VllmFlags) -> None:
    for name in (FLAG, "--kv-offloading-size"):
        if any(moves) and flags.decides(name):
            raise SetupError(f"{name} cannot go with --cpu-tier-gib, --peer-pull or a role, which set it up")


def with_tier(moves: Moves, on_cpu: bool) -> Moves:
    """Adds a tier in host memory if pulls are wanted without one, since peers read only from that tier."""
    if not moves.peer_pull or moves.cpu_tier_gib:
        return moves
    share_gib = shutil.disk_usage(_SHARED_MEMORY).total / GIB / _WORKERS_PER_MACHINE
    return moves._replace(cpu_tier_gib=min(share_gib, 1.0) if on_cpu else share_gib)


def check_room(moves: Moves, tiers: int) -> None:
    if not moves.cpu_tier_gib:
        return
    wanted_gib, free_gib = moves.cpu_tier_gib * tiers, shutil.disk_usage(_SHARED_MEMORY).free / GIB
    if wanted_gib > free_gib:
        raise SetupError(
            f"{tiers} tier(s) in host memory need {wanted_gib:g} GiB of {_SHARED_MEMORY}, which has "
            f"{free_gib:.2f} GiB free; lower --cpu-tier-gib, or give a container more shared memory"
        )


def remove_tiers(engine_id: str) -> None:
    """Deletes a worker's tiers from shared memory. A vLLM that dies, and some that stop, leave them there."""
    for path in _SHARED_MEMORY.glob(f"vllm_offload_{engine_id}*.mmap"):
        path.unlink(missing_ok=True)


def transfer_config(moves: Moves, engine_id: str, on_cpu: bool) -> JsonObject | None:
    """The value of FLAG."""
    threads = {"num_threads": 1} if on_cpu else {}  # a NIXL thread keeps a core busy that the model needs
    connectors: list[JsonObject] = []
    if moves.role:  # first, since the first connector that offers blocks gets to load them
        ours = {"kv_connector_module_path": addon.LEASE_CHECK_MODULE} if on_cpu else {}
        connectors.append(_connector("NixlConnector", _ROLES[moves.role], threads) | ours)
    if moves.cpu_tier_gib:
        extra: JsonObject = {
            "spec_name": cpu_tier.SPEC_NAME if on_cpu else "TieringOffloadingSpec",
            "cpu_bytes_to_use": int(moves.cpu_tier_gib * GIB),
            "self_describing_kv_events": True,
            **({"spec_module_path": CPU_TIER_MODULE} if on_cpu else {}),
            **({"secondary_tiers": [{"type": "p2p", **threads}]} if moves.peer_pull else {}),
        }
        connectors.append(_connector("OffloadingConnector", "kv_both", extra))
    if not connectors:
        return None
    both = _connector("MultiConnector", "kv_both", {"connectors": connectors})
    config = both if len(connectors) > 1 else connectors[0]
    return config | {"engine_id": engine_id, "kv_load_failure_policy": "recompute"}


def _connector(name: str, role: str, extra: JsonObject) -> JsonObject:
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}


def side_channels(moves: Moves, host: str, ranks: int) -> dict[str, str]:
    """The side channels' hosts and ports. By default they stay on loopback if the worker's `host` does."""
    variables: dict[str, str] = {}
    taken: set[int] = set()
    for channel in _channels(moves):
        address = os.environ.get(f"{channel}_HOST") or _address_for_peers(host, f"{channel}_HOST")
        ports = free_run_of_ports(address, ranks, taken)  # rank r adds r
        taken.update(ports)
        variables[f"{channel}_HOST"] = address
        variables[f"{channel}_PORT"] = os.environ.get(f"{channel}_PORT") or str(ports[0])
    return variables


def _channels(moves: Moves) -> list[str]:
    return [_PULL_CHANNEL] * moves.peer_pull + [_HAND_OVER_CHANNEL] * bool(moves.role)


def _address_for_peers(host: str, variable: str) -> str:
    """The address at which peers reach this worker. vLLM gives them the one that it binds, so a wildcard will
    not do.
    """
    if is_loopback(host):
        return "127.0.0.1"
    try:
        address = socket.gethostbyname(socket.gethostname() if host in ("0.0.0.0", "::") else host)
    except OSError:
        address = None
    if address is None or is_loopback(address):
        raise SetupError(f"cannot tell at which address other workers reach this one; set {variable}")
    return address


def notices(moves: Moves, variables: dict[str, str]) -> Iterator[str]:
    if moves.cpu_tier_gib:
        yield f"It keeps {moves.cpu_tier_gib:.3g} GiB of KV in host memory."
    for channel in _channels(moves):
        host, port = variables[f"{channel}_HOST"], variables[f"{channel}_PORT"]
        if not is_loopback(host):
            yield f"Whoever reaches {host}:{port} can read its KV, with no key. Keep that network private."


def given_config(flags: VllmFlags) -> JsonObject | None:
    """The operator's own value of FLAG. It is empty if given key by key, as vLLM allows."""
    if not flags.decides(FLAG):
        return None
    try:
        config = json.loads(flags.text(FLAG) or "")
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}


def is_known(config: JsonObject) -> bool:
    """Whether a value of FLAG has only connectors whose behaviour we know."""
    if config.get("kv_connector") != "MultiConnector":
        return str(config.get("kv_connector")) in _KNOWN_CONNECTORS
    match config.get("kv_connector_extra_config"):
        case {"connectors": list(parts)}:
            return all(isinstance(part, dict) and is_known(part) for part in parts)
    return False


def transport_defaults(config: JsonObject, variables: dict[str, str], on_cpu: bool) -> dict[str, str]:
    """Keeps NIXL's transport, UCX, on loopback if the side channels are. By default it listens on every
    interface.
    """
    hosts = [variables.get(f"{channel}_HOST", "localhost") for channel in (_PULL_CHANNEL, _HAND_OVER_CHANNEL)]
    names_a_host = '"host"' in json.dumps(config)  # as a peer tier's own settings may
    if names_a_host or not all(map(is_loopback, hosts)):
        return {}
    return {"UCX_NET_DEVICES": "lo"} | ({"UCX_TLS": "tcp,self"} if on_cpu else {})
