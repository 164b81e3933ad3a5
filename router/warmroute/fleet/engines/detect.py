"""Which engine a worker is. Nothing else outside an engine's own files names one."""

from warmroute.fleet.client.address import EventSource
from warmroute.fleet.client.probe import Prober
from warmroute.fleet.engines.base import Engine
from warmroute.fleet.engines.info import WorkerInfo
from warmroute.fleet.engines.model_list import read_model
from warmroute.fleet.engines.sglang import info as sglang_info
from warmroute.fleet.engines.sglang.engine import Sglang
from warmroute.fleet.engines.vllm import info as vllm_info
from warmroute.fleet.engines.vllm.engine import Vllm
from warmroute.prompt.model.checkpoint import Checkpoint
from warmroute.settings import RenderSettings

# An upstream may be one of these engines too. Each has a field in its replies that no other server has.
REPLY_MARKS = ("stop_reason", sglang_info.REPLY_MARK)


async def read_info(prober: Prober, settings: RenderSettings, given_events: EventSource | None) -> WorkerInfo:
    if (await read_model(prober, settings)).owner == sglang_info.OWNER:
        return await sglang_info.read_info(prober, settings, given_events)
    return await vllm_info.read_info(prober, settings, given_events)


def engine_for(info: WorkerInfo, checkpoint: Checkpoint) -> Engine:
    return Sglang(info, checkpoint) if info.engine == sglang_info.NAME else Vllm(info)


def usual_engine() -> Engine:
    """The engine that we assume until a worker has been probed."""
    return Vllm(None)
