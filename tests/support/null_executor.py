"""An executor for vLLM that computes nothing. It runs inside the environment that newest_vllm.py makes.

It declares the cache layers that `null_executor` in the model's config.json lists, and answers each step
with one token for every request whose prompt is done. All else is vLLM's own code.
"""

import sys
import time
from concurrent.futures import Future

import torch
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

BACKEND = "null_executor.NullExecutor"
_REPLY_IDS = range(300, 550)  # ordinary words in the tiny model's vocabulary


class NullExecutor(Executor):
    def _init_executor(self):
        self._settings = self.model_config.hf_config.null_executor
        self._requests = {}  # by id: the tokens so far, and the ids with which the reply is to go on

    def check_health(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        constants = {
            "determine_available_memory": 2**30,
            "get_supported_kv_cache_layouts": ["LBHNC"],
            "get_supported_tasks": ("generate",),
        }
        return _answer([constants.get(method)], non_block)

    def compile_or_warm_up_model(self):
        return []

    def get_kv_cache_layer_configs(self):
        layers = [self._layer(kind) for kind in self._settings["groups"]]
        if self.speculative_config:
            full = self._layer("full")
            layers.append(type(full)(full.manager_config, full.spec, is_draft=True))
        return [{f"model.layers.{index}.attn": layer for index, layer in enumerate(layers)}]

    def _layer(self, kind):
        block_tokens, window_tokens = self.cache_config.block_size, self._settings["window_tokens"]
        page = AttentionSpec(block_size=block_tokens, num_kv_heads=1, head_size=1, dtype=torch.float32)
        if kind == "full":
            return managers.FullAttentionManager.layer_config(page)
        if kind == "window":
            return managers.SlidingWindowManager.layer_config(page, sliding_window=window_tokens)
        if kind == "chunked":
            return managers.ChunkedLocalAttentionManager.layer_config(
                page, attention_chunk_size=window_tokens
            )
        assert kind == "state", kind
        self.cache_config.mamba_block_size = block_tokens
        alignment = self._settings["checkpoint_alignment"]
        return managers.MambaManager.layer_config(
            MambaSpec(block_size=block_tokens, shapes=((page.page_size_bytes,),), dtypes=(torch.uint8,)),
            enable_prefix_caching=self.cache_config.enable_prefix_caching,
            num_speculative_blocks=self.vllm_config.num_speculative_tokens,
            num_prefill_checkpoint_blocks=int(alignment is not None),
            prefill_checkpoint_alignment=alignment,
        )

    def execute_model(self, step, non_block=False):
        for request_id in step.finished_req_ids:
            self._requests.pop(request_id, None)
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:  # also those that resume after a preemption
            generated = len(new.prefill_token_ids) - len(new.prompt_token_ids)
            script = (new.sampling_params.extra_args or {}).get("reply_ids", [])
            self._requests[new.req_id] = list(new.prefill_token_ids), iter(script[generated:])
            computed[new.req_id] = new.num_computed_tokens
        sampled = []
        for request_id, count in step.num_scheduled_tokens.items():
            tokens, script = self._requests[request_id]
            if computed[request_id] + count < len(tokens):
                sampled.append([])
                continue
            tokens.append(next(script, _REPLY_IDS[(tokens[-1] * 31 + len(tokens)) % len(_REPLY_IDS)]))
            sampled.append(tokens[-1:])
        if self._settings["step_s"]:
            time.sleep(self._settings["step_s"])
        output = ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), sampled_token_ids=sampled)
        if self.vllm_config.kv_transfer_config:
            output.kv_connector_output = self._finish_copies(step.kv_connector_metadata)
        return _answer(output, non_block)

    def _finish_copies(self, jobs):
        """Reports each copy to or from the tier in host memory as done. No other connector is served."""
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata

        done = dict.fromkeys([*jobs.load_jobs, *jobs.store_jobs], self.parallel_config.world_size)
        return KVConnectorOutput(
            finished_recving={job.req_id for job in jobs.load_jobs.values() if not job.sync},
            kv_connector_worker_meta=OffloadingWorkerMetadata(completed_jobs=done),
        )


def _answer(value, as_future):
    if not as_future:
        return value
    future = Future()
    future.set_result(value)
    return future


def engine_core(arguments, executor=NullExecutor):
    """vLLM's EngineCore in this process, for the arguments of `vllm serve`: a model folder, then flags."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.engine.core import EngineCore

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model", *map(str, arguments), f"--distributed-executor-backend={BACKEND}"])
    return EngineCore(EngineArgs.from_cli_args(parsed).create_engine_config(), executor, True)


def add_request(core, request_id, prompt_ids, max_tokens=1, reply_ids=(), **fields):
    """Queues a request for `core.step()`, and returns vLLM's own Request. `fields` go to that."""
    from vllm import SamplingParams
    from vllm.v1.request import Request

    sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args={"reply_ids": reply_ids})
    request = Request(
        request_id, list(prompt_ids), sampling, None, block_hasher=core.request_block_hasher, **fields
    )
    core.add_request(request)
    return request


def main():
    """The `vllm` command."""
    from vllm.entrypoints.cli.main import main as vllm_main

    if sys.argv[1:2] == ["serve"]:
        sys.argv.append(f"--distributed-executor-backend={BACKEND}")
    vllm_main()
