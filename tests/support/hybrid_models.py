"""Tiny models with random weights whose caches have several groups, for real vLLM on a CPU.

    model, *vllm_flags = hybrid_arguments(tmp_path, "lfm2", blocks=600)
    warmroute up --model MODEL -- VLLM_FLAGS

They have the tiny model's vocabulary and template. Their replies are noise.
"""

import json
import subprocess
from pathlib import Path

from tests.support.models import tiny_model
from tests.support.real import vllm_command

WINDOW_TOKENS = 128
_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
_QWEN_TEXT = _SMALL | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
_CONFIGS = {
    # Three window groups and full attention.
    "gemma3": _SMALL
    | {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "sliding_window": WINDOW_TOKENS,
        "query_pre_attn_scalar": 64,
    },
    # Three state groups and full attention. The states are small, so blocks keep the size that is asked for.
    "lfm2": _SMALL
    | {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv"] * 3 + ["full_attention"],
        "conv_L_cache": 3,
        "conv_dim": 64,
        "block_dim": 64,
        "block_ff_dim": 64,
        "block_auto_adjust_ff_dim": False,
    },
    # Likewise, but blocks grow to the size of a state. As in the real checkpoints, it has a vision tower.
    "qwen3.5": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": _QWEN_TEXT,
        "vision_config": {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
        | {"out_hidden_size": 64},
    },
    # One group, with a drafter.
    "eagle": _SMALL,
}
SHAPES = tuple(_CONFIGS)
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def hybrid_model(folder, shape):
    """Writes a model of one of SHAPES, without weights, and returns its folder."""
    folder = tiny_model(folder, config=_CONFIGS[shape] | {"max_position_embeddings": 8192})
    if shape == "qwen3.5":
        _add_vision(folder)
    return folder


def hybrid_arguments(folder, shape, *, blocks=600, context_tokens=4096):
    """Writes the model. Returns its folder, then the flags that vLLM needs for it."""
    model = hybrid_model(folder / shape, shape)
    arguments = [
        str(model),
        "--load-format=dummy",
        "--kv-cache-memory-bytes=256M",
        f"--max-model-len={context_tokens}",
        f"--num-gpu-blocks-override={blocks}",
    ]
    if shape == "eagle":
        drafter = tiny_model(folder / "drafter", config=_SMALL | {"num_hidden_layers": 1})
        config = {"method": "eagle", "model": str(drafter), "num_speculative_tokens": 1}
        arguments.append(f"--speculative-config={json.dumps(config)}")
    return arguments


def write_weights(folder):
    """Random weights that are large enough for wrong KV to show in the logprobs."""
    script = """if True:
        import sys, torch, transformers
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(sys.argv[1])
        config.get_text_config().initializer_range = 0.1
        model = getattr(transformers, config.architectures[0])(config)
        model.save_pretrained(sys.argv[2])
    """
    saved = Path(folder, "saved")
    subprocess.run([vllm_command().with_name("python"), "-c", script, folder, saved], check=True)
    (saved / "model.safetensors").rename(Path(folder, "model.safetensors"))


def _add_vision(folder):
    config, tokenizer = (
        json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json")
    )
    first_id = config.pop("vocab_size")
    for token_id, (key, text) in enumerate(_VISION_TOKENS.items(), first_id):
        config[key] = token_id
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": token_id, "content": text})
    config["text_config"] |= {key: config[key] for key in ("eos_token_id", "max_position_embeddings")}
    config["text_config"]["vocab_size"] = first_id + len(_VISION_TOKENS)
    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    patches |= {"processor_class": "Qwen3VLProcessor", "size": {"shortest_edge": 4096, "longest_edge": 65536}}
    files = {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "preprocessor_config.json": patches | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": patches | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
