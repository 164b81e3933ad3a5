"""vLLM's flags for models that mix full attention with layers that keep a recurrent state.

Their blocks grow to the size of one state, often over 1,000 tokens, and a hit must end where a block does.
With --prefix-match-unit it can end inside one. But vLLM refuses to start unless the unit divides every block,
and the cache has full attention, states and nothing else. It finds that out only after loading the weights,
so the unit is set only where the model's config.json and the operator's flags prove it valid.
"""

import math
import os
import re
from typing import Any

from warmroute_workers.vllm import connectors
from warmroute_workers.vllm.flags import VllmFlags

MATCH_UNIT = "--prefix-match-unit"
_BLOCK_SIZE = "--block-size"
# A hit then loses 32 tokens on average. A finer unit saves little more, and costs a hash for each unit.
_UNIT_TOKENS = 64
_LEAST_UNIT_TOKENS = 16
# The architectures whose caching in vLLM we have checked. Of the others, LFM2's states are too small to make
# its blocks grow, and Qwen4 and GLM-5.3-Flash have further kinds of layer.
_ARCHITECTURES = re.compile(
    r"(Qwen3Next|Qwen3_5(Moe)?|KimiLinear|KimiK31?|NemotronH|GraniteMoeHybrid)"
    r"For(CausalLM|ConditionalGeneration)"
)
# With any of these, the cache's layers or blocks may not be what config.json says.
_CHANGE_THE_CACHE = (
    "--attention-backend",
    "--attention-config",
    "--config",
    "--convert",
    "--disable-hybrid-kv-cache-manager",
    "--hf-config-path",
    "--kv-cache-dtype-skip-layers",
    "--kv-offloading-backend",
    "--mamba-block-size",
    "--mamba-cache-mode",
    "--model-impl",
    "--no-enable-prefix-caching",
    "--runner",
    "--scheduler-cls",
    "--sliding-window-cache-dtype",
)
_OVERRIDES_LAYERS = re.compile(r"architectures|layer|window|interval|pattern|attn|dsa")
_DRAFTER_FLAGS = ("--speculative-config", "--spec-method", "--spec-model")
# These drafters add no layer, or one of full attention. A drafter that is a model of its own may have
# windows.
_PLAIN_DRAFTER = re.compile(r"method\W+(\w*mtp|ngram|suffix)")
_STATE_LAYERS = {"linear_attention", "mamba"}
_FULL_LAYERS = {"full_attention", "attention"}
_LAYERS_WITHOUT_CACHE = {"mlp", "moe"}
_NEMOTRON_LAYERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def needs_bfloat16_on_cpu(config: dict[str, Any]) -> bool:
    """vLLM's CPU kernel for linear attention takes nothing else, and fails only at the first request."""
    return "linear_attention" in _layer_kinds(_text_config(config))


def match_unit_flags(config: dict[str, Any], flags: VllmFlags, block_tokens: int | None) -> dict[str, str]:
    """Empty unless the unit helps and is valid. `block_tokens` is our own --block-size, if we set one."""
    if flags.decides(MATCH_UNIT) or not _has_only_states_and_full_attention(config) or _may_differ(flags):
        return {}
    # A block grows in multiples of --block-size, so whatever divides that divides the block.
    block_tokens = flags.number(_BLOCK_SIZE, block_tokens or _UNIT_TOKENS)
    unit_tokens = math.gcd(block_tokens, _UNIT_TOKENS)
    is_batch_invariant = os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0"  # then vLLM takes no finer unit
    if unit_tokens < (_UNIT_TOKENS if is_batch_invariant else _LEAST_UNIT_TOKENS):
        return {}
    # With latent attention, blocks grow in multiples of 128 anyway, and some of its kernels refuse a size of
    # 64.
    is_latent = "kv_lora_rank" in _text_config(config)
    return {MATCH_UNIT: str(unit_tokens)} | ({} if is_latent else {_BLOCK_SIZE: str(block_tokens)})


def _has_only_states_and_full_attention(config: dict[str, Any]) -> bool:
    match config.get("architectures"):
        case [str(architecture)] if _ARCHITECTURES.fullmatch(architecture):
            text_config = _text_config(config)
        case _:
            return False
    # Kimi's sparse attention (DSA) sizes its blocks by a rule of its own.
    if text_config.get("sliding_window") or text_config.get("dsa_config"):
        return False
    kinds = _layer_kinds(text_config) - _LAYERS_WITHOUT_CACHE
    return bool(kinds & _STATE_LAYERS and kinds & _FULL_LAYERS) and kinds <= _STATE_LAYERS | _FULL_LAYERS


def _may_differ(flags: VllmFlags) -> bool:
    """Whether the operator has set something under which we cannot tell what the cache will be."""
    drafter = " ".join(map(flags.as_typed, _DRAFTER_FLAGS)).strip()
    transfer = connectors.given_config(flags)
    return bool(
        set(flags.names) & set(_CHANGE_THE_CACHE)
        or _OVERRIDES_LAYERS.search(flags.as_typed("--hf-overrides"))
        or (drafter and (not _PLAIN_DRAFTER.search(drafter) or re.search(r"\bmodel\b", drafter)))
        or (transfer is not None and not connectors.is_known(transfer))
    )


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def _layer_kinds(text_config: dict[str, Any]) -> set[str]:
    """The kinds of layer that the model has. Each family lists them in another way."""
    match text_config:
        case {"layer_types": [*kinds]} | {"layers_block_type": [*kinds]}:
            return set(map(str, kinds))
        case {"hybrid_override_pattern": str(letters)}:
            return {_NEMOTRON_LAYERS.get(letter, letter) for letter in letters}
        case {"linear_attn_config": {"kda_layers": [_, *_], "full_attn_layers": [_, *_]}}:
            return {"linear_attention", "full_attention"}
        case {"full_attention_interval": int(every), "num_hidden_layers": int(count)} if 1 < every <= count:
            return {"linear_attention", "full_attention"}
    return set()
