"""Engines as they would be made for a worker, without one."""

from types import SimpleNamespace

from warmroute.fleet.engines.detect import engine_for
from warmroute.fleet.engines.info import CacheShape, ServedModel, WorkerInfo


def engine(name, *, vocabulary_size=100, config=(), **told):
    info = {
        "model": ServedModel("m", "m", True, None, {}),
        "add_on": None,
        "vllm_version": None,
        "started_at_s": None,
        "has_metrics": False,
        "cache": CacheShape(16, 9, True, True),
        "ranks": {0: None},
    }
    checkpoint = SimpleNamespace(vocabulary=SimpleNamespace(size=vocabulary_size), config=dict(config))
    return engine_for(WorkerInfo(**info | told, engine=name), checkpoint)


def engines():
    return [engine("vLLM"), engine("SGLang")]
