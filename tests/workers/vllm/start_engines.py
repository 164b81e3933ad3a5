"""Starts vLLM's engine, without weights, for each case in a JSON file. It runs in newest_vllm's environment.

vLLM sizes the blocks from the model's real state shapes, as it would for an attention kernel with the case's
`kernel_tokens`, and then makes all of its own checks. The result replaces the file: for each case, the block
size and the hit of a prompt that extends another, or why vLLM refused to start.
"""

import json
import sys
from pathlib import Path

import null_executor
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

PROMPT_TOKENS, MOST_STEPS = 3000, 50


def executor_for(case):
    class Kernel(AttentionBackend):
        get_supported_kernel_block_sizes = staticmethod(lambda *_: [MultipleOf(case["kernel_tokens"])])

    class SizingExecutor(null_executor.NullExecutor):
        def _init_executor(self):
            layout = {"groups": case["groups"], "window_tokens": 512, "checkpoint_alignment": None}
            self.model_config.hf_config.null_executor = layout | {"step_s": 0}
            super()._init_executor()
            if not self.cache_config.user_specified_block_size:
                self.cache_config.block_size = case["kernel_tokens"]  # the least that a platform may prefer
            current_platform._align_hybrid_block_size(self.vllm_config, Kernel)

    return SizingExecutor


def outcome(case):
    try:
        core = null_executor.engine_core(case["arguments"], executor_for(case))
    except ValueError as error:
        return str(error)
    try:
        cached_tokens(core, PROMPT_TOKENS)
        if core.scheduler.connector:  # then the hit must come from the tier
            for _ in range(3):  # the steps in which its copies end
                core.step()
            assert core.reset_prefix_cache()
        block_tokens = core.vllm_config.cache_config.block_size
        return {"block_tokens": block_tokens, "cached_tokens": cached_tokens(core, PROMPT_TOKENS + 100)}
    finally:
        core.shutdown()


def cached_tokens(core, length):
    request = null_executor.add_request(core, str(length), [300 + at % 250 for at in range(length)])
    for _ in range(MOST_STEPS):
        outputs, _ = core.step()
        if request.is_finished():
            return outputs[0].outputs[0].prefill_stats.num_cached_tokens
    raise AssertionError(f"the request is stuck in {request.status}")


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(json.dumps({name: outcome(case) for name, case in json.loads(path.read_text()).items()}))
