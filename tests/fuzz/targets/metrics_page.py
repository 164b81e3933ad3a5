"""The scanner of a worker's /metrics page, as each engine uses it."""

import math

from warmroute.fleet.engines.metrics_page import read_labels, read_start_time
from warmroute.fleet.engines.sglang import info as sglang
from warmroute.fleet.engines.vllm import info as vllm

WORDS = [b"{", b"}", b" ", b'="', b"+Inf", b"1e308", b"vllm:cache_config_info", b"sglang:token_usage"]


def seeds():
    return [
        b"# HELP vllm:num_requests_running Requests.\n"
        b'vllm:num_requests_running{engine="0",model_name="a \\" } b"} 3.0\n'
        b'vllm:num_requests_running{engine="1",model_name="m"} 1.0 1700000000\n'
        b'vllm:kv_cache_usage_perc{engine="0"} 0.25\n'
        b'vllm:cache_config_info{block_size="16",num_gpu_blocks="200",engine="0"} 1.0\n'
        b"process_start_time_seconds 1.79e+09\n",
        b'sglang:num_running_reqs{dp_rank="1",tp_rank="0"} 2.0\n'
        b'sglang:realtime_tokens_total{mode="decode"} 9.0\n'
        b'sglang:realtime_tokens_total{mode="prefill_compute"} 70.0\n',
    ]


def check(data):
    read_labels(data, b"vllm:cache_config_info")
    read_start_time(data)
    for engine in (vllm, sglang):
        for load in engine.LOAD_METRICS.read(data).values():
            assert all(0 <= figure < math.inf for figure in (load.running, load.waiting, load.kv_usage))
