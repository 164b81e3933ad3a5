"""The simulator's step and copy times beside those of a GPU. Needs PyTorch for CUDA and 80 GB on the card.

python -m tests.benchmarks.gpu_step_times

The model has Llama-3.1-8B's shape and random BF16 weights. As in an engine, projections are joined, the
small operations are fused, and a step is one CUDA graph. Unlike in an engine, the KV cache is not paged and
nothing is scheduled, so these are the times of the GPU alone.
"""

from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from warmroute_workers.sim.step_times import KV_TOKEN_BYTES, StepTimes

LAYERS, WIDTH, MLP_WIDTH, VOCABULARY = 32, 4096, 14_336, 128_256
HEADS, KV_HEADS, HEAD_WIDTH = 32, 8, 128
CACHE_TOKENS = 400_000
COPIED_TOKENS = 8192


class Step(NamedTuple):
    """One prompt's `chunk` after `depth` cached tokens, and `batch` decoding requests of `context` each."""

    chunk: int = 0
    depth: int = 0
    batch: int = 0
    context: int = 0

    def simulated_s(self):
        pairs = self.chunk * (self.depth + self.chunk / 2)
        return StepTimes().duration_s(self.chunk + self.batch, self.batch * self.context, pairs)


STEPS = [
    *(Step(chunk, depth) for depth in (0, 8192, 32_768, 98_304) for chunk in (64, 256, 512, 2048, 8192)),
    *(
        Step(batch=batch, context=context)
        for context in (1024, 8192, 20_480, 98_304)
        for batch in (1, 4, 8, 16, 64, 256)
        if batch * context <= CACHE_TOKENS
    ),
    *(Step(chunk, 32_768, 8, 32_768) for chunk in (512, 2048, 8184)),
]


def random(*shape, scale=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=scale)


def flash(queries, keys, values, causal):
    return torch.ops.aten._scaled_dot_product_flash_attention(queries, keys, values, is_causal=causal)[:2]


def cudnn(queries, keys, values, causal):
    attention = torch.ops.aten._scaled_dot_product_cudnn_attention
    return attention(queries, keys, values, None, compute_log_sumexp=True, is_causal=causal)[:2]


@torch.compile(dynamic=True)
def add_and_norm(stream, update, weight):
    stream = stream + update
    return stream, rms_norm(stream, (WIDTH,), weight, 1e-5)


@torch.compile(dynamic=True)
def gate(projected):
    return silu(projected[:, :MLP_WIDTH]) * projected[:, MLP_WIDTH:]


@torch.compile(dynamic=True)
def rotate(heads, cos, sin):
    return heads * cos + heads.roll(HEAD_WIDTH // 2, -1) * sin


@torch.compile(dynamic=True)
def merge(first, first_log_sum, second, second_log_sum):
    return torch.lerp(second.float(), first.float(), (first_log_sum - second_log_sum).sigmoid()).bfloat16()


def prefill_attention(kernel, queries, cache):
    """cuDNN cannot start a causal mask at a depth, so the earlier tokens get a call of their own."""
    chunk = len(queries)
    queries, cache = queries.transpose(0, 1)[None], cache.transpose(1, 2)[:, None]
    result, log_sum = kernel(queries, *cache[..., -chunk:, :], True)
    if cache.size(-2) > chunk:
        earlier, earlier_log_sum = kernel(queries, *cache[..., :-chunk, :], False)
        shape = (1, HEADS, chunk, 1)
        result = merge(result, log_sum.view(shape), earlier, earlier_log_sum.view(shape))
    return result[0].transpose(0, 1).reshape(chunk, WIDTH)


def decode_attention(kernel, queries, cache):
    """The heads that share keys go in as one head's queries, so that the cache is read once."""
    grouped = queries.unflatten(1, (KV_HEADS, -1))
    return kernel(grouped, *cache.transpose(2, 3), False)[0].reshape(-1, WIDTH)


def check_attention(kernel):
    """A kernel that skipped part of the cache would look fast."""
    queries, cache = random(64, HEADS, HEAD_WIDTH), random(2, 512, KV_HEADS, HEAD_WIDTH)
    mask = torch.ones(64, 512, dtype=torch.bool, device="cuda").tril(512 - 64)
    inputs = (each.float().transpose(0, 1) for each in (queries, *cache))
    exact = scaled_dot_product_attention(*inputs, mask, enable_gqa=True).transpose(0, 1).flatten(1)
    close = partial(torch.testing.assert_close, atol=5e-3, rtol=2e-2, check_dtype=False)
    close(prefill_attention(kernel, queries, cache), exact)
    close(decode_attention(kernel, queries[-1:], cache[:, None]), exact[-1:])


class Model:
    def __init__(self):
        qkv_width = (HEADS + 2 * KV_HEADS) * HEAD_WIDTH
        shapes = (qkv_width, WIDTH), (WIDTH, WIDTH), (2 * MLP_WIDTH, WIDTH), (WIDTH, MLP_WIDTH)
        self.layers = [[random(*shape, scale=shape[1] ** -0.5) for shape in shapes] for _ in range(LAYERS)]
        self.caches = [random(2, CACHE_TOKENS, KV_HEADS, HEAD_WIDTH) for _ in range(LAYERS)]
        self.embedding, self.norm = random(VOCABULARY, WIDTH), random(WIDTH)
        self.cos, self.sin = random(2, max(step.chunk + step.batch for step in STEPS), 1, HEAD_WIDTH) / 2

    def run(self, step, ids, prefill_kernel, decode_kernel):
        chunk, depth, batch, context = step
        stream = update = self.embedding[ids]
        for (qkv, out, up, down), cache in zip(self.layers, self.caches, strict=True):
            stream, hidden = add_and_norm(stream, update, self.norm)
            heads = linear(hidden, qkv).unflatten(1, (-1, HEAD_WIDTH))
            heads = rotate(heads, self.cos[: len(ids)], self.sin[: len(ids)])
            queries, new_kv = heads[:, :HEADS], heads[:, HEADS:].unflatten(1, (2, -1)).transpose(0, 1)
            attended = []
            if chunk:
                cache[:, depth : depth + chunk] = new_kv[:, :chunk]
                attended.append(prefill_attention(prefill_kernel, queries[:chunk], cache[:, : depth + chunk]))
            if batch:
                contexts = cache[:, -batch * context :].unflatten(1, (batch, context))
                contexts[:, :, -1] = new_kv[:, chunk:]
                attended.append(decode_attention(decode_kernel, queries[chunk:], contexts))
            update = linear(torch.cat(attended) if chunk and batch else attended[0], out)
            stream, hidden = add_and_norm(stream, update, self.norm)
            update = linear(gate(linear(hidden, up)), down)
        hidden = add_and_norm(stream, update, self.norm)[1]
        return linear(hidden[max(chunk - 1, 0) :], self.embedding).argmax(-1)


def graph_time_s(work):
    """The median over half a second, and three runs at least, so that the card is at its sustained clock."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    times_s = []
    while len(times_s) < 3 or sum(times_s) < 0.5:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_s.append(start.elapsed_time(end) / 1000)
    return median(times_s)


def print_row(*labels, measured_s, simulated_s):
    figures = f"{measured_s * 1000:.2f}", f"{simulated_s * 1000:.2f}", f"{measured_s / simulated_s:.2f}"
    print(*labels, *figures, sep=" | ", flush=True)


def time_steps():
    kernels = flash, cudnn
    for kernel in kernels:
        check_attention(kernel)
    model = Model()
    print("Chunk | Depth | Batch | Context | Best kernels | GPU, ms | Simulated, ms | Ratio")
    for step in STEPS:
        ids = torch.randint(VOCABULARY, (step.chunk + step.batch,), device="cuda")
        measured_s, names = min(
            (
                graph_time_s(partial(model.run, step, ids, prefill, decode)),
                " and ".join(kernel.__name__ for kernel in (prefill, decode) if kernel),
            )
            for prefill in (kernels if step.chunk else [None])
            for decode in (kernels if step.batch else [None])
        )
        print_row(*step, names, measured_s=measured_s, simulated_s=step.simulated_s())


def copy_pieces(device, host, piece_bytes):
    for target, source in zip(device.split(piece_bytes), host.split(piece_bytes), strict=True):
        target.copy_(source, non_blocking=True)


def time_copies():
    host = torch.randint(256, (COPIED_TOKENS * KV_TOKEN_BYTES,), dtype=torch.uint8).pin_memory()
    device = torch.empty_like(host, device="cuda")
    print(f"\n{COPIED_TOKENS} tokens from pinned memory, in | GB/s | GPU, ms | Simulated, ms | Ratio")
    for name, piece_bytes in (
        ("one piece", len(host)),
        ("blocks of 16 tokens", 16 * KV_TOKEN_BYTES),
        ("blocks of 64 tokens, layer by layer", 64 * KV_TOKEN_BYTES // LAYERS),
        ("blocks of 16 tokens, layer by layer", 16 * KV_TOKEN_BYTES // LAYERS),
    ):
        measured_s = graph_time_s(partial(copy_pieces, device, host, piece_bytes))
        speed = f"{len(host) / measured_s / 1e9:.1f}"
        print_row(name, speed, measured_s=measured_s, simulated_s=COPIED_TOKENS * StepTimes().tier_token_s)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    with torch.no_grad():
        time_steps()
        time_copies()
