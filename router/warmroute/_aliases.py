"""Keeps the import paths and names of earlier releases working. Paths are under `warmroute.`."""

import importlib
import importlib.abc
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

# Each old module, and where it is. An old path is never given to another module.
_MODULES = {
    "api.chat": "api.openai.chat",
    "api.chunks": "api.openai.chunks",
    "api.completions": "api.openai.completions",
    "api.embeddings": "api.openai.embeddings",
    "api.fold": "api.openai.aggregate",
    "api.generation": "api.openai.common",
    "api.messages": "api.anthropic.messages",
    "api.messages_content": "api.anthropic.content",
    "api.messages_reply": "api.anthropic.reply",
    "api.messages_tools": "api.anthropic.tools",
    "api.plain": "api.openai.raw_prompts",
    "api.relay": "api.openai.relay",
    "api.responses": "api.openai.responses",
    "api.responses_items": "api.openai.responses_items",
    "api.responses_reply": "api.openai.responses_reply",
    "api.responses_tools": "api.openai.responses_tools",
    "api.tokenize": "api.openai.tokenize",
    "api.whole": "api.openai.unstreamed",
    "fleet.address": "fleet.client.address",
    "fleet.cache_check": "fleet.verify.cache_check",
    "fleet.connection": "fleet.client.connection",
    "fleet.event_sockets": "fleet.events.sockets",
    "fleet.facts": "fleet.engines.vllm.facts",
    "fleet.failures": "fleet.client.failures",
    "fleet.kv_events": "fleet.events.feed",
    "fleet.parity": "fleet.verify.parity",
    "fleet.probe": "fleet.client.probe",
    "fleet.redis_link": "cluster.redis_link",
    "fleet.roster": "fleet.discovery.roster",
    "fleet.scrape": "fleet.engines.vllm.metrics",
    "fleet.shared_workers": "cluster.shared_workers",
    "fleet.time_share": "fleet.events.time_share",
    "fleet.trial": "fleet.engines.vllm.one_token",
    "fleet.uniformity": "fleet.verify.uniformity",
    "fleet.verification": "fleet.verify.verification",
    "fleet.worker_changes": "cluster.worker_changes",
    "gateway.access": "tenants.access",
    "gateway.admin": "gateway.handlers.admin",
    "gateway.attempt": "gateway.inference.attempt",
    "gateway.catalog": "gateway.models.catalog",
    "gateway.continuation": "gateway.inference.continuation",
    "gateway.counting": "gateway.handlers.counting",
    "gateway.delivery": "gateway.inference.delivery",
    "gateway.drain": "gateway.http.drain",
    "gateway.gauges": "gateway.telemetry.gauges",
    "gateway.generation": "gateway.inference.generation",
    "gateway.intake": "gateway.http.body_reader",
    "gateway.journal": "gateway.request_log",
    "gateway.lanes": "gateway.http.render_threads",
    "gateway.listeners": "gateway.process.listeners",
    "gateway.logs": "gateway.telemetry.logs",
    "gateway.metrics": "gateway.telemetry.metrics",
    "gateway.order": "gateway.inference.prepared",
    "gateway.outlet": "gateway.http.streaming",
    "gateway.passage": "gateway.inference.stream_buffer",
    "gateway.pool": "gateway.models.pool",
    "gateway.processes": "gateway.process.supervisor",
    "gateway.quotas": "tenants.quotas",
    "gateway.record": "gateway.http.record",
    "gateway.replica": "cluster.replica",
    "gateway.replication": "cluster.replication",
    "gateway.response_store": "cluster.response_store",
    "gateway.routes": "gateway.handlers.routes",
    "gateway.shared_response_store": "cluster.shared_response_store",
    "gateway.siblings": "gateway.process.ipc",
    "gateway.suspects": "gateway.models.quarantine",
    "gateway.tracing": "gateway.telemetry.tracing",
    "gateway.visit": "gateway.http.context",
    "prompt.defusing": "prompt.escaping",
    "prompt.formats": "prompt.tokenizers",
    "prompt.formats.fastokens_engine": "prompt.tokenizers.fastokens_engine",
    "prompt.formats.folder": "prompt.tokenizers.folder",
    "prompt.formats.gguf": "prompt.tokenizers.gguf",
    "prompt.formats.gguf_header": "prompt.tokenizers.gguf_header",
    "prompt.formats.gguf_splits": "prompt.tokenizers.gguf_splits",
    "prompt.formats.own_tokenizer": "prompt.tokenizers.own_tokenizer",
    "prompt.formats.patterns": "prompt.tokenizers.patterns",
    "prompt.formats.pipeline": "prompt.tokenizers.pipeline",
    "prompt.formats.rank_families": "prompt.tokenizers.rank_families",
    "prompt.formats.ranks": "prompt.tokenizers.ranks",
    "prompt.formats.tokenizer_json": "prompt.tokenizers.tokenizer_json",
    "prompt.handover": "prompt.worker_fields",
    "prompt.landmarks": "prompt.message_offsets",
    "prompt.misfits": "prompt.template_checks",
    "routing.block_tree": "routing.cache.block_tree",
    "routing.due_events": "routing.cache.due_events",
    "routing.event_reader": "routing.cache.event_reader",
    "routing.events": "routing.cache.events",
    "routing.index": "routing.cache.index",
    "routing.keys": "routing.cache.keys",
    "routing.ledger": "routing.load",
    "routing.lineage": "routing.estimates.lineage",
    "routing.memory": "routing.estimates.memory",
    "routing.offload": "routing.cache.offload",
    "routing.pauses": "routing.estimates.pauses",
    "routing.speeds": "routing.estimates.speeds",
}

# For a module, the names that it has lost, and where each is.
_NAMES = {
    "fleet.client.failures": {"blame": "fleet.engines.vllm.errors:blame"},
    "fleet.engines.vllm.one_token": {"Trial": "fleet.engines.vllm.one_token:OneTokenProbe"},
    "gateway.http.body_reader": {"Intake": "gateway.http.body_reader:BodyReader"},
    "gateway.http.context": {"Visit": "gateway.http.context:RequestContext"},
    "gateway.http.render_threads": {"Lanes": "gateway.http.render_threads:RenderThreads"},
    "gateway.inference.prepared": {
        "Order": "gateway.inference.prepared:PreparedRequest",
        "place_order": "gateway.inference.prepared:prepare_request",
    },
    "gateway.inference.stream_buffer": {"Passage": "gateway.inference.stream_buffer:StreamBuffer"},
    "gateway.models.quarantine": {"Suspects": "gateway.models.quarantine:Quarantine"},
    "gateway.process.ipc": {"Siblings": "gateway.process.ipc:ProcessGroup"},
    "gateway.request_log": {"Journal": "gateway.request_log:RequestLog"},
    "prompt.message_offsets": {"Landmarks": "prompt.message_offsets:MessageOffsets"},
    "routing.cache.events": {"decode_batch": "fleet.engines.vllm.events:decode_batch"},
    "routing.estimates.lineage": {"Visit": "routing.estimates.lineage:PrefixPath"},
    "routing.job": {
        "Cost": "routing.lease:Cost",
        "Demand": "routing.lease:Demand",
        "Lease": "routing.lease:Lease",
    },
    "routing.load": {"Ledger": "routing.load:LoadTracker"},
}


class _MovedModule(SourceFileLoader):
    """It names the real file, which `python -m` reads, but an import gets the very module."""

    def exec_module(self, module: ModuleType) -> None:
        new_name = _MODULES[self.name.removeprefix("warmroute.")]
        sys.modules[self.name] = importlib.import_module(f"warmroute.{new_name}")


class _ModuleWithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        old_names, attributes = _NAMES[self.name.removeprefix("warmroute.")], vars(module)

        def find(name: str) -> object:
            if name not in old_names:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            return pkgutil.resolve_name(f"warmroute.{old_names[name]}")

        public = attributes.get("__all__") or [name for name in attributes if not name.startswith("_")]
        attributes.update(__getattr__=find, __all__=[*public, *old_names])


class AliasFinder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "warmroute":
            return None
        if name in _MODULES:
            place = Path(__file__).parent.joinpath(*_MODULES[name].split("."))
            file = str(place / "__init__.py" if place.is_dir() else place.with_suffix(".py"))
            return importlib.util.spec_from_file_location(fullname, file, loader=_MovedModule(fullname, file))
        if name in _NAMES and (spec := PathFinder.find_spec(fullname, path)) and spec.origin:
            spec.loader = _ModuleWithOldNames(fullname, spec.origin)
            return spec
        return None
