"""The add-on inside vLLM's HTTP server: it reports the worker's render_version and refuses any other.

vLLM loads it with `--middleware`. It imports only the standard library, so that a copy of this file works
in any environment of vLLM; the version is computed by the router's code, in a process of its own.
"""

import asyncio
import json
import os
import sys
import uuid
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any

INFO_PATH = "/warmroute/info"
VERSION_HEADER = "x-warmroute-render-version"
# A JSON list: the command that prints the version, with the rendering settings that vLLM does not have.
VERSION_COMMAND_VARIABLE = "WARMROUTE_ADDON_COMMAND"
# With data parallelism vLLM runs several HTTP servers on one port, which must all report the same life.
BOOT_ID_VARIABLE = "WARMROUTE_ADDON_BOOT_ID"
VERSION_COMMAND = [sys.executable, "-m", "warmroute_workers.vllm.version"]

_ROLES = {"kv_both": "both", "kv_producer": "prefill", "kv_consumer": "decode"}

_Message = dict[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]


def describe(
    render_version: str, engine: str, tool_parser: str | None, reasoning_parser: str | None, **abilities: Any
) -> dict[str, Any]:
    """The body of INFO_PATH, for one life of a worker."""
    return {
        "format": 1,
        "render_version": render_version,
        "boot_id": os.environ.get(BOOT_ID_VARIABLE) or uuid.uuid4().hex,
        "engine": engine,
        "simulated": engine == "sim",
        "tool_parser": tool_parser,
        "reasoning_parser": reasoning_parser,
        **abilities,
    }


def conflict(ours: str, theirs: str) -> dict[str, Any]:
    """The body of the 409 for ids of another version."""
    message = f"This worker has render_version {ours}, but the request's ids have {theirs[:100]}."
    return {"error": {"message": message, "type": "render_version_mismatch", "param": None, "code": 409}}


class Addon:
    """ASGI middleware."""

    def __init__(self, app: Callable[[_Message, _Receive, _Send], Awaitable[None]]) -> None:
        self._app = app
        self._info: dict[str, Any] = {}

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] == "lifespan":
            try:
                self._info = await _describe_vllm(scope["app"].state)
            except Exception as error:
                # Raising would not do: the server takes that for an app without a lifespan, and starts.
                await receive()
                await send({"type": "lifespan.startup.failed", "message": f"warmroute add-on: {error}"})
                return
        elif scope["type"] == "http":
            ours = self._info["render_version"]
            if scope["path"].removeprefix(scope.get("root_path", "")) == INFO_PATH:
                await self._answer(send, 200, self._info)
                return
            for name, value in scope["headers"]:
                if name == VERSION_HEADER.encode() and value != ours.encode():
                    await self._answer(send, 409, conflict(ours, value.decode("latin-1")))
                    return
        await self._app(scope, receive, send)

    async def _answer(self, send: _Send, status: int, body: dict[str, Any]) -> None:
        content = json.dumps(body).encode()
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", str(len(content)).encode()),
            (VERSION_HEADER.encode(), self._info["render_version"].encode()),
        ]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": content})


async def _describe_vllm(state: Any) -> dict[str, Any]:
    arguments = state.args
    command = json.loads(os.environ.get(VERSION_COMMAND_VARIABLE, "null")) or VERSION_COMMAND
    process = await asyncio.create_subprocess_exec(
        *command, *_render_flags(arguments), stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
    )
    output, problem = await process.communicate()
    if process.returncode:
        raise RuntimeError(f"cannot compute render_version. {problem.decode(errors='replace').strip()}")
    tool_parser = arguments.tool_call_parser if arguments.enable_auto_tool_choice else None
    reasoning_parser = arguments.reasoning_parser or arguments.structured_outputs_config.reasoning_parser
    version = output.decode().split()[-1]
    return describe(version, "vllm", tool_parser, reasoning_parser or None, **_abilities(state))


def _abilities(state: Any) -> dict[str, Any]:
    """What vLLM really runs with, whoever set it. Of a vLLM that keeps this elsewhere, nothing is claimed."""
    try:
        scheduler, transfer = state.vllm_config.scheduler_config, state.vllm_config.kv_transfer_config
        return {
            "max_sequences": scheduler.max_num_seqs,
            "priority_policy": scheduler.policy == "priority",
            "role": None,
            **(_connector_abilities(vars(transfer)) if transfer else {}),
        }
    except (AttributeError, LookupError, TypeError, ValueError):
        return {}


def _connector_abilities(connector: dict[str, Any]) -> dict[str, Any]:
    name, extra = connector["kv_connector"], connector.get("kv_connector_extra_config") or {}
    abilities: dict[str, Any] = {}
    if name == "MultiConnector":
        for part in extra["connectors"]:
            abilities |= _connector_abilities(part)
    elif name == "NixlConnector":
        abilities["role"] = _ROLES[connector["kv_role"]]
        abilities["hand_over_lease_s"] = extra.get("kv_lease_duration", 30)
    elif name == "OffloadingConnector":
        abilities["cpu_tier_bytes"] = int(extra["cpu_bytes_to_use"])
        for tier in extra.get("secondary_tiers", ()):
            if tier["type"] == "p2p":
                host = tier.get("host") or os.environ.get("VLLM_P2P_SIDE_CHANNEL_HOST", "localhost")
                port = tier.get("port") or os.environ.get("VLLM_P2P_SIDE_CHANNEL_PORT", 5710)
                abilities["peer_pull"] = {"host": host, "port": int(port)}
    return abilities


def _render_flags(arguments: Namespace) -> list[str]:
    """The rendering settings that vLLM really runs with, whoever gave them."""
    template_arguments = arguments.default_chat_template_kwargs
    values = {
        "model": arguments.model,
        "revision": arguments.revision,
        "tokenizer": arguments.tokenizer,
        "chat-template": arguments.chat_template,
        "default-chat-template-kwargs": json.dumps(template_arguments) if template_arguments else None,
        "served-model-name": arguments.served_model_name[0] if arguments.served_model_name else None,
    }
    return [f"--{name}={value}" for name, value in values.items() if value]
