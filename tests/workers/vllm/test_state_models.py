"""When the launcher sets --prefix-match-unit, and that vLLM accepts what it sets."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support import newest_vllm
from tests.support.models import tiny_model
from warmroute_workers.vllm.flags import VllmFlags
from warmroute_workers.vllm.state_models import match_unit_flags, needs_bfloat16_on_cpu

UNIT, BLOCK = "--prefix-match-unit", "--block-size"
# These have the head and state sizes of published models, from which vLLM sizes its blocks.
QWEN_TEXT = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
}
QWEN = {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", **QWEN_TEXT}
QWEN_VISION = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "text_config": QWEN_TEXT}
QWEN_NEXT = {key: value for key, value in QWEN_TEXT.items() if key != "layer_types"} | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "full_attention_interval": 4,
}
NEMOTRON = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M-M*",
    "num_hidden_layers": 6,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "sliding_window": None,
}
GRANITE = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba"] * 3 + ["attention"],
    "num_hidden_layers": 4,
    "num_key_value_heads": 4,
}
KIMI_TEXT = {"kv_lora_rank": 512, "linear_attn_config": {"kda_layers": [1, 2, 3], "full_attn_layers": [4]}}
KIMI = {"architectures": ["KimiK3ForConditionalGeneration"], "text_config": KIMI_TEXT}
MTP = '{"method": "mtp", "num_speculative_tokens": 2}'


def chosen(config, *flags, block_tokens=None):
    return match_unit_flags(config, VllmFlags(flags), block_tokens)


@pytest.mark.parametrize("config", [QWEN, QWEN_VISION, QWEN_NEXT, NEMOTRON, GRANITE])
def test_a_model_of_states_and_full_attention_gets_a_unit_and_blocks_that_it_divides(config):
    assert chosen(config) == {UNIT: "64", BLOCK: "64"}
    assert chosen(config, block_tokens=32) == {UNIT: "32", BLOCK: "32"}


def test_latent_attention_keeps_vllms_own_block_size():
    assert chosen(KIMI) == {UNIT: "64"}


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"architectures": ["LlamaForCausalLM"]},
        {"architectures": "Qwen3_5ForCausalLM", "text_config": 5},
        QWEN | {"architectures": ["Qwen3_5ForSlotDecision"]},
        QWEN | {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
        QWEN | {"layer_types": ["linear_attention"] * 4},
        QWEN_NEXT | {"full_attention_interval": 1},
        GRANITE | {"layer_types": ["attention"] * 4},
        NEMOTRON | {"hybrid_override_pattern": "M-M-M-"},
        NEMOTRON | {"hybrid_override_pattern": "M-M?M*"},
        NEMOTRON | {"sliding_window": 4096},
        KIMI | {"text_config": KIMI_TEXT | {"dsa_config": {"index_head_dim": 128}}},
    ],
)
def test_any_other_model_gets_none(config):
    assert chosen(config) == {}


@pytest.mark.parametrize(
    ("flags", "unit"),
    [
        (["--block-size", "256"], "64"),
        (["--block_size=48"], "16"),
        (["--block-size=8"], None),
        (["--prefix-match-unit=128"], None),
        (["--no-enable-prefix-caching"], None),
        (["--config", "flags.yaml"], None),
        (["-ac.backend", "FLASHINFER"], None),
        (["-tp", "4", "-dcp", "2", "--kv-cache-dtype=fp8", "--kv-offloading-size=8"], "64"),
        (["--hf-overrides", '{"text_config": {"rope_parameters": {"rope_type": "yarn"}}}'], "64"),
        (["--hf-overrides.sliding_window=512", "--hf-overrides.rope_theta=1"], None),
        (["-sc", MTP], "64"),
        (["--speculative-config.method", "qwen3_next_mtp", "-sc.num_speculative_tokens=1"], "64"),
        (["--spec-method=ngram"], "64"),
        (["-sc", '{"method": "dflash", "model": "org/drafter"}'], None),
        (["--spec-method=mtp", "--spec-model=org/drafter"], None),
        (["--kv-transfer-config", '{"kv_connector": "NixlConnector"}'], "64"),
        (["--kv-transfer-config", '{"kv_connector": "LMCacheConnectorV1"}'], None),
    ],
)
def test_the_operators_flags_change_the_unit_or_rule_it_out(flags, unit):
    assert chosen(QWEN, *flags).get(UNIT) == unit


def test_batch_invariance_rules_out_a_finer_unit(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert (chosen(QWEN)[UNIT], chosen(QWEN, "--block-size=32")) == ("64", {})


def test_only_linear_attention_needs_bfloat16_on_a_cpu():
    configs = (QWEN_VISION, QWEN_NEXT, NEMOTRON, {})
    assert list(map(needs_bfloat16_on_cpu, configs)) == [True, True, False, False]


STATES = ["state"] * 3 + ["full"]


def case(folder, config, flags=(), groups=STATES, kernel_tokens=16):
    """The operator's `flags` with the launcher's own, as start_engines.py takes them."""
    ours = [f"{name}={value}" for name, value in chosen(config, *flags).items()]
    model = tiny_model(folder, config=config | {"dtype": "bfloat16"})
    common = ["--enable-prefix-caching", "--max-model-len=8192", "--num-gpu-blocks-override=600"]
    arguments = [str(model), *common, "--enforce-eager", *ours, *flags]
    return {"arguments": arguments, "groups": groups, "kernel_tokens": kernel_tokens}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    qwen, windowed = folder / "qwen", ["state", "window", "full"]
    cases = {
        "qwen": case(qwen, QWEN),
        "qwen3-next": case(folder / "next", QWEN_NEXT),
        "nemotron": case(folder / "nemotron", NEMOTRON),
        "granite": case(folder / "granite", GRANITE),
        "a kernel of 128": case(qwen, QWEN, kernel_tokens=128),
        "blocks of 48": case(qwen, QWEN, ["--block-size=48"]),
        "tensor parallel": case(qwen, QWEN, ["-tp=4"]),
        "context parallel": case(qwen, QWEN, ["-tp=4", "-dcp=2"]),
        "mtp": case(qwen, QWEN, ["-sc", MTP]),
        "a tier": case(qwen, QWEN, [newest_vllm.tier_flag()]),
        "turned off": case(qwen, QWEN, [f"{BLOCK}=1088", f"{UNIT}=1088"]),
        "refused: any block size": case(qwen, QWEN, [f"{UNIT}=64"]),
        "refused: one group": case(qwen, QWEN, groups=["full"]),
        "refused: a window": case(qwen, QWEN, groups=windowed),
    }
    (folder / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("start_engines.py")
    subprocess.run([newest_vllm.python_command(), script, folder / "cases.json"], check=True)
    return json.loads((folder / "cases.json").read_text())


@pytest.mark.vllm
@pytest.mark.newest_vllm
def test_vllm_starts_with_our_unit_and_then_hits_inside_its_blocks(outcomes):
    lost_tokens = {
        name: outcome if isinstance(outcome, str) else 3000 - outcome["cached_tokens"]
        for name, outcome in outcomes.items()
        if not name.startswith("refused")
    }
    assert lost_tokens.pop("turned off") == 3000 % 1088
    assert lost_tokens == dict.fromkeys(lost_tokens, 3000 % 64) | {"blocks of 48": 3000 % 16}


@pytest.mark.vllm
@pytest.mark.newest_vllm
@pytest.mark.parametrize("name", ["any block size", "one group", "a window"])
def test_vllm_refuses_a_unit_in_the_cases_that_the_launcher_avoids(outcomes, name):
    assert "Invalid prefix_match_unit" in outcomes[f"refused: {name}"]
