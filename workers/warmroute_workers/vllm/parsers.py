"""Which of vLLM's output parsers fit a model.

A model writes calls and reasoning as its template writes them in the history, so the template is a better
guide than the architecture, which fine-tunes of one base share whatever their format.
"""

from typing import NamedTuple


class Parsers(NamedTuple):
    tools: str | None = None
    reasoning: str | None = None


# These have no template, or one that vLLM does not use.
_BY_MODEL_TYPE = {
    "kimi_k3": Parsers("kimi_k3", "kimi_k3"),
    "gpt_oss": Parsers("openai", "openai_gptoss"),
    "deepseek_v32": Parsers("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": Parsers("deepseek_v4", "deepseek_v4"),
    "deepseek_v41": Parsers("deepseek_v41", "deepseek_v41"),
    "muse_glimmer": Parsers("muse_glimmer", "muse_glimmer"),
}
_WITHOUT_TEMPLATE = {
    "kimi_linear": _BY_MODEL_TYPE["kimi_k3"],
    **dict.fromkeys(("mistral", "mistral3", "ministral3", "mixtral"), Parsers("mistral")),
}
# The first row whose marks are all in the template decides. A row without a reasoning parser leaves
# that to the template's use of <think>.
_BY_TEMPLATE: list[tuple[tuple[str, ...], Parsers]] = [
    (("<|channel|>", "<|message|>"), _BY_MODEL_TYPE["gpt_oss"]),
    (("atem:",), _BY_MODEL_TYPE["muse_glimmer"]),
    (("DSML", " calls>"), _BY_MODEL_TYPE["deepseek_v41"]),
    (("DSML", "function_calls>"), _BY_MODEL_TYPE["deepseek_v32"]),
    (("DSML",), _BY_MODEL_TYPE["deepseek_v4"]),
    (("<｜tool▁calls▁begin｜>", "```json"), Parsers("deepseek_v3")),
    (("<｜tool▁calls▁begin｜>",), Parsers("deepseek_v31", "deepseek_v3")),
    (("<|tool_calls_section_begin|>", "<think>"), Parsers("kimi_k2", "kimi_k2")),
    (("<|tool_calls_section_begin|>",), Parsers("kimi_k2")),
    (("<mm:think>",), Parsers("minimax_m3", "minimax_m3")),
    (("<minimax:tool_call>",), Parsers("minimax_m2", "minimax_m2")),
    (("<seed:tool_call>",), Parsers("seed_oss", "seed_oss")),
    (("[gMASK]", "<arg_key>"), Parsers("glm47", "glm45")),
    (("<|tool_call>",), Parsers("gemma4", "gemma4")),
    (("[TOOL_CALLS]", "[THINK]"), Parsers("mistral", "mistral")),
    (("[TOOL_CALLS]",), Parsers("mistral")),
    (("<|python_start|>",), Parsers("llama4_pythonic")),
    (("<|start_header_id|>", "ipython"), Parsers("llama3_json")),
    (("<|start_of_role|>", "<tool_call>"), Parsers("granite4")),
    (("<|start_of_role|>",), Parsers("granite")),
    (("<|tool|>", "<|/tool|>"), Parsers("phi4_mini_json")),
    (("<function=", "truncate_history_thinking"), Parsers("qwen3_coder", "nemotron_v3")),
    (("<function=", "<tool_call>"), Parsers("qwen3_coder")),
    (("<tool_call>", "arguments"), Parsers("hermes")),
    (("<|im_start|>",), Parsers("hermes")),
]


def known_parsers(model_type: str | None, template: str) -> Parsers:
    if model_type in _BY_MODEL_TYPE:
        return _BY_MODEL_TYPE[model_type]
    if not template:
        return _WITHOUT_TEMPLATE.get(model_type or "", Parsers())
    found = next((row for marks, row in _BY_TEMPLATE if all(mark in template for mark in marks)), Parsers())
    return Parsers(found.tools, found.reasoning or _think_parser(template))


def _think_parser(template: str) -> str | None:
    """Both parsers take a reply without </think> for reasoning, so a mention of <think> is not enough."""
    if "<think>" in template and "enable_thinking" in template:
        return "qwen3"
    _, found, generation_prompt = template.rpartition("add_generation_prompt")
    return "deepseek_r1" if found and "<think>" in generation_prompt else None


def overridden(known: Parsers, tool_choice: str, reasoning_choice: str) -> Parsers:
    """Applies the operator's choices: `auto`, `none` or a parser's name."""
    return Parsers(
        {"auto": known.tools, "none": None}.get(tool_choice, tool_choice),
        {"auto": known.reasoning, "none": None}.get(reasoning_choice, reasoning_choice),
    )
