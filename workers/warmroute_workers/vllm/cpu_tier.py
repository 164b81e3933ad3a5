"""Lets vLLM's CPU build keep a KV tier in host memory, which vLLM itself copies to only from a GPU.

vLLM loads a copy of this file. Only the copying is ours: eviction, events and peers stay vLLM's.
"""

import time
from typing import Any

SPEC_NAME = "CopyingSpec"


class _Copier:
    """vLLM's OffloadingWorker, for chunks of one block. A job is done by the time it is accepted."""

    def __init__(self, region: Any, caches: Any, result_type: Any) -> None:
        self._region, self._result_type = region, result_type
        self._devices = [cache.tensor.view(-1, cache.page_size_bytes) for cache in caches.tensors]
        self._hosts = [region.create_next_worker_view(cache.page_size_bytes) for cache in caches.tensors]
        self._block_bytes = sum(cache.page_size_bytes for cache in caches.tensors)
        self._finished: list[Any] = []

    def submit_store(self, job_id: int, device: Any, host: Any) -> bool:
        return self._copy(job_id, self._devices, device.block_ids, self._hosts, host.block_ids)

    def submit_load(self, job_id: int, host: Any, device: Any) -> bool:
        return self._copy(job_id, self._hosts, host.block_ids, self._devices, device.block_ids)

    def get_finished(self) -> list[Any]:
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        pass

    def shutdown(self) -> None:
        self._hosts.clear()  # the region cannot close while it has views
        self._region.cleanup()

    def _copy(self, job_id: int, sources: list[Any], reads: Any, targets: list[Any], writes: Any) -> bool:
        began = time.perf_counter()
        for read, write in zip(reads.tolist(), writes.tolist(), strict=True):
            for source, target in zip(sources, targets, strict=True):
                target[write] = source[read]
        seconds = time.perf_counter() - began
        self._finished.append(self._result_type(job_id, True, len(reads) * self._block_bytes, seconds))
        return True


def __getattr__(name: str) -> type:
    """The spec extends a class of vLLM's, so it is made only when vLLM asks for it."""
    if name != SPEC_NAME:
        raise AttributeError(name)
    from vllm.v1.kv_offload import base
    from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
    from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

    if hasattr(base, "DevicePointers"):  # later versions give addresses in place of block numbers
        raise RuntimeError("On a CPU, --cpu-tier-gib and --peer-pull need vLLM 0.32.")

    class CopyingSpec(TieringOffloadingSpec):  # type: ignore[misc]
        def get_worker(self, kv_caches: Any) -> _Copier:
            region = SharedOffloadRegion(
                engine_id=self.config.engine_id,
                num_chunks=self.num_chunks,
                rank=0 if self.replicated_layout else self.config.parallel.rank,
                kv_bytes_per_chunk=self.kv_bytes_per_chunk,
                cpu_page_size=self.cpu_page_size_per_worker,
            )
            return _Copier(region, kv_caches, base.TransferResult)

    return CopyingSpec
