"""Makes vLLM 0.32 discard a hand-over that it has read too late, as vLLM itself does from 0.35.

Once a hand-over's lease ends, the prefill worker gives its blocks to other prompts. A decode worker that read
them then would answer from those, and cache them. vLLM loads a copy of this file.
"""

import importlib
import time
from typing import Any


def __getattr__(name: str) -> Any:
    """The connector extends a class of vLLM's, so it is made only when vLLM asks for it."""
    if name != "NixlConnector":
        raise AttributeError(name)
    stock = importlib.import_module("vllm.distributed.kv_transfer.kv_connector.v1.nixl").NixlConnector
    if not importlib.import_module("vllm").__version__.startswith("0.32."):
        return stock

    class NixlConnector(stock):  # type: ignore[misc,valid-type]
        def request_finished(self, request: Any, block_ids: list[int]) -> Any:
            return self.request_finished_all_groups(request, (block_ids,))

        def request_finished_all_groups(self, request: Any, block_ids: tuple[list[int], ...]) -> Any:
            """On the prefill worker: writes the lease's end, by its own clock, into the hand-over."""
            end_s = time.perf_counter() + self.connector_scheduler._kv_lease_duration
            keeps_blocks, hand_over = super().request_finished_all_groups(request, block_ids)
            if hand_over and hand_over["do_remote_prefill"]:
                hand_over["remote_blocks_expiry_time"] = end_s
            return keeps_blocks, hand_over

        def get_transfer_results(self, finished_ids: set[str]) -> Any:
            """On the decode worker: fails each read that ends too late, before its blocks are cached.

            vLLM's test allows for the difference between the two clocks, which its handshake has measured.
            """
            worker = self.connector_worker
            reads = dict(worker._recving_metadata)
            results = super().get_transfer_results(finished_ids)
            for request_id in results.finished_recving - results.failed_recving:
                read = reads[request_id]
                is_clock_known = read.remote.engine_id in worker._engine_clock_offset
                if not is_clock_known or worker._is_turn2_read_expired(read):
                    worker.xfer_stats.record_kv_expired_req()
                    results.failed_recving.add(request_id)
            return results

    globals()[name] = NixlConnector
    return NixlConnector
