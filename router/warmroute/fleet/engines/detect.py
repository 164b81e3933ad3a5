"""Which engine a worker is. Nothing else outside an engine's own files names one."""

from warmroute.fleet.engines.base import Engine
from warmroute.fleet.engines.vllm.engine import Vllm


def usual_engine() -> Engine:
    """What a worker is taken for until it has been probed."""
    return Vllm()
