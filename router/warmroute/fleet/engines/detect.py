"""Which engine a worker is. Nothing else outside an engine's own files names one."""

from warmroute.fleet.client.address import EventSource
from warmroute.fleet.client.probe import Prober
from warmroute.fleet.engines.base import Engine
from warmroute.fleet.engines.facts import Facts
from warmroute.fleet.engines.model_list import read_model
from warmroute.fleet.engines.sglang import facts as sglang_facts
from warmroute.fleet.engines.sglang.engine import Sglang
from warmroute.fleet.engines.vllm import facts as vllm_facts
from warmroute.fleet.engines.vllm.engine import Vllm
from warmroute.prompt.checkpoint import Checkpoint
from warmroute.settings import RenderSettings


async def read_facts(prober: Prober, settings: RenderSettings, given_events: EventSource | None) -> Facts:
    if (await read_model(prober, settings)).owner == sglang_facts.OWNER:
        return await sglang_facts.read_facts(prober, settings, given_events)
    return await vllm_facts.read_facts(prober, settings, given_events)


def engine_for(facts: Facts, checkpoint: Checkpoint) -> Engine:
    return Sglang(facts, checkpoint) if facts.engine == sglang_facts.NAME else Vllm(facts)


def usual_engine() -> Engine:
    """What a worker is taken for until it has been probed."""
    return Vllm(None)
