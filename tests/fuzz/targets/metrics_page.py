"""The scanner of a worker's /metrics page, as each engine uses it."""

import math

from warmroute.fleet.engines.sglang import facts as sglang
from warmroute.fleet.engines.vllm import metrics as vllm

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
    vllm.read_cache_config(data)
    for report in (vllm.read_report(data), sglang.read_report(data)):
        for load in report.loads.values():
            assert all(0 <= figure < math.inf for figure in (load.running, load.waiting, load.kv_usage))
