"""The add-on inside vLLM's HTTP server: it reports the worker's render_version and refuses any other.

vLLM loads it with `--middleware`. It needs nothing of ours, so that a copy of this file works
in any environment of vLLM; the version is computed by the router's code, in a process of its own.
"""

import asyncio
import contextvars
import hashlib
import importlib
import json
import os
import re
import struct
import sys
import uuid
from argparse import Namespace
from array import array
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

INFO_PATH = "/warmroute/info"
VERSION_HEADER = "x-warmroute-render-version"
# A JSON list: the command that prints the version, with the rendering settings that vLLM does not have.
VERSION_COMMAND_VARIABLE = "WARMROUTE_ADDON_COMMAND"
STATE_LAYOUT_VARIABLE = "VLLM_SSM_CONV_STATE_LAYOUT"
# With data parallelism vLLM runs several HTTP servers on one port, which must all report one boot_id.
BOOT_ID_VARIABLE = "WARMROUTE_ADDON_BOOT_ID"
VERSION_COMMAND = [sys.executable, "-m", "warmroute_workers.vllm.version"]

# With this header's value N, a chat request has N ids ahead of its JSON, as little-endian 32-bit numbers.
# That spares vLLM's event loop parsing and checking them one by one. The JSON has PACKED in their place, so a
# vLLM in which none of this takes effect finds no valid JSON, or no valid ids, and refuses the request.
PACKED_IDS_HEADER, PACKED = "x-warmroute-packed-ids", "packed"
_ID_BYTES = 4
_packed_ids: contextvars.ContextVar[bytearray] = contextvars.ContextVar("packed_ids")
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# Even a fine-tune that changes a tenth of the weights is all but sure to change a sample.
_SAMPLES_PER_FILE, _SAMPLE_BYTES = 256, 1024
_ROLES = {"kv_both": "both", "kv_producer": "prefill", "kv_consumer": "decode"}
# From 0.35, vLLM discards a hand-over that it has read too late. For 0.32, our lease_check.py does that.
LEASE_CHECK_MODULE, _RELEASE_OF_MODULE, _FIRST_TO_CHECK_LEASE = "warmroute_lease_check", (0, 32), (0, 35)

_Message = dict[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]


def describe(
    render_version: str, engine: str, tool_parser: str | None, reasoning_parser: str | None, **abilities: Any
) -> dict[str, Any]:
    """The body of INFO_PATH. It holds until the worker restarts."""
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
                if name == PACKED_IDS_HEADER.encode() and self._info["packed_ids"] and value.isdigit():
                    scope, receive = _without_ids(scope, receive, int(value[:20]))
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
    commit, _, version = output.decode().splitlines()[-1].rpartition(" ")
    abilities = _abilities(state) | {"commit": commit or None}
    abilities |= {"packed_ids": await _accept_packed_ids(state), "weights_id": _weights_id(state)}
    return describe(version, "vllm", tool_parser, reasoning_parser or None, **abilities)


def _abilities(state: Any) -> dict[str, Any]:
    """What vLLM really runs with, whoever set it. Empty if this vLLM keeps its settings elsewhere."""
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
        abilities["checks_lease"] = _checks_lease(connector.get("kv_connector_module_path"))
    elif name == "OffloadingConnector":
        abilities["cpu_tier_bytes"] = int(extra["cpu_bytes_to_use"])
        for tier in extra.get("secondary_tiers", ()):
            if tier["type"] == "p2p":
                host = tier.get("host") or os.environ.get("VLLM_P2P_SIDE_CHANNEL_HOST", "localhost")
                port = tier.get("port") or os.environ.get("VLLM_P2P_SIDE_CHANNEL_PORT", 5710)
                abilities["peer_pull"] = {"host": host, "port": int(port)}
    return abilities


def _checks_lease(module: str | None) -> bool:
    version = getattr(sys.modules.get("vllm"), "__version__", "")
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    return release >= _FIRST_TO_CHECK_LEASE or (module, release) == (LEASE_CHECK_MODULE, _RELEASE_OF_MODULE)


def _weights_id(state: Any) -> str | None:
    """A digest that tells whether two workers may share KV. vLLM itself compares only names and shapes."""
    try:
        model, cache = state.vllm_config.model_config, state.vllm_config.cache_config
        settings = [model.dtype, model.quantization, cache.cache_dtype, state.args.hf_overrides]
        if getattr(model, "is_hybrid", False):  # a state in another layout would be read as noise
            settings.append(os.environ.get(STATE_LAYOUT_VARIABLE, "SD"))
        digest = hashlib.sha256(json.dumps(settings, default=str, sort_keys=True).encode())
        place = Path(state.args.model)
        if not place.exists():
            hub = importlib.import_module("huggingface_hub")
            place = Path(
                hub.try_to_load_from_cache(model.model, "config.json", revision=model.revision)
            ).parent
        files = [place] if place.is_file() else sorted(place.iterdir())
        weights = [file for file in files if file.suffix in _WEIGHT_FILES]
        for file in weights:
            size = file.stat().st_size
            with file.open("rb", buffering=0) as opened:
                for sample in range(_SAMPLES_PER_FILE):
                    opened.seek(size * sample // _SAMPLES_PER_FILE)
                    digest.update(opened.read(_SAMPLE_BYTES))
        if (place / "config.json").exists():  # it says how positions are encoded
            digest.update((place / "config.json").read_bytes())
        # If vLLM keeps the weights elsewhere, the folder's name is their commit, which identifies them.
        if not weights:
            digest.update(os.fsencode(place.name))
    except (AttributeError, ImportError, OSError, TypeError, ValueError):
        return None
    return digest.hexdigest()[:16]


async def _accept_packed_ids(state: Any) -> bool:
    """Has vLLM take the request's packed ids in place of PACKED. Returns whether it could.

    That replaces a private function of vLLM's, so the replacement stays only if a trial request works.
    """
    try:
        numpy = importlib.import_module("numpy")
        renderer: Any = importlib.import_module("vllm.renderers.online_renderer")
        checked_ids = renderer._reused_prompt_token_ids
    except (ImportError, AttributeError):
        return False

    def reused_ids(request: Any, *arguments: Any, **named: Any) -> Any:
        transfer, packed = getattr(request, "kv_transfer_params", None), _packed_ids.get(None)
        if not (packed and isinstance(transfer, dict) and transfer.get("prompt_token_ids") == PACKED):
            return checked_ids(request, *arguments, **named)
        # vLLM still decides whether the ids apply. To check them against its vocabulary, the largest will do.
        transfer["prompt_token_ids"] = [int(numpy.frombuffer(packed, "<u4").max())]
        return checked_ids(request, *arguments, **named) and array("I", packed).tolist()

    renderer._reused_prompt_token_ids = reused_ids
    if await _runs_packed_ids(state, renderer):
        return True
    renderer._reused_prompt_token_ids = checked_ids
    return False


async def _runs_packed_ids(state: Any, renderer: Any) -> bool:
    """Whether vLLM makes a prompt of exactly the packed ids, and refuses one outside its vocabulary."""

    async def prompt_of(ids: list[int]) -> Any:
        before = _packed_ids.set(bytearray(struct.pack(f"<{len(ids)}I", *ids)))
        try:
            request = renderer.ChatCompletionRequest(
                messages=[{"role": "user", "content": ""}], kv_transfer_params={"prompt_token_ids": PACKED}
            )
            _, [prompt] = await state.online_renderer.render_chat(request)
            return prompt["prompt_token_ids"]
        except Exception:  # another version of vLLM can fail in any way
            return None
        finally:
            _packed_ids.reset(before)

    return await prompt_of([5, 7, 6]) == [5, 7, 6] and await prompt_of([5, 2**31, 6]) is None


def _without_ids(scope: _Message, receive: _Receive, count: int) -> tuple[_Message, _Receive]:
    """The request without its packed ids. They are read only when vLLM reads the body, so after it has
    checked the API key.
    """
    size, packed = count * _ID_BYTES, bytearray()
    _packed_ids.set(packed)

    async def receive_rest() -> _Message:
        message = await receive()
        if message["type"] != "http.request" or len(packed) == size:
            return message
        body, missing = message.get("body", b""), size - len(packed)
        packed.extend(body[:missing])
        return message | {"body": body[missing:]}

    headers = [header for header in scope["headers"] if header[0] != b"content-length"]
    return scope | {"headers": headers}, receive_rest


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
