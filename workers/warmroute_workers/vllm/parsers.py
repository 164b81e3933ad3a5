"""Which of vLLM's output parsers fit a model.

A model writes calls and reasoning as its template writes them in the history, so the template is a better
guide than the architecture, which fine-tunes of one base share whatever their format. We have the template
write a call, and take the parser that reads that very text.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from jinja2 import TemplateError

from warmroute.prompt.jinja.sandbox import Sandbox
from warmroute.prompt.renderer import Renderer


class Parsers(NamedTuple):
    tools: str | None = None
    reasoning: str | None = None


# These models have no template, or one that vLLM does not use.
_BY_MODEL_TYPE = {
    "kimi_k3": Parsers("kimi_k3", "kimi_k3"),
    "gpt_oss": Parsers("openai", "openai_gptoss"),
    "deepseek_v32": Parsers("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": Parsers("deepseek_v4", "deepseek_v4"),
    "deepseek_v41": Parsers("deepseek_v41", "deepseek_v41"),
    "muse_glimmer": Parsers("muse_glimmer", "muse_glimmer"),
    "qwen4_moe": Parsers("qwen4", "qwen4"),
    "ergo": Parsers("ergo", "ergo"),
}
_WITHOUT_TEMPLATE = {
    "kimi_linear": _BY_MODEL_TYPE["kimi_k3"],
    **dict.fromkeys(("mistral", "mistral3", "ministral3", "mixtral"), Parsers("mistral")),
}

_NAME = "wrsample9"  # also the call's id: Kimi writes only that, and Mistral wants nine letters or digits
_QUESTION = "WARMROUTE_QUESTION"
_JSON_CALL = r'\{\s*("name":\s*"NAME",\s*"arguments":|"arguments":.*"name":\s*"NAME")'
_XML_CALL = r"<tool_call>\s*<function=NAME>\s*<parameter="
_KEYED_CALL = r"<tool_call>NAME\s*<arg_key>"
_KIMI_CALL = r"<\|tool_calls_section_begin\|>\s*<\|tool_call_begin\|>"
_MISTRAL_CALL = rf"\[TOOL_CALLS\]\s*(NAME(\[CALL_ID\]\w+)?\[ARGS\]|\[{_JSON_CALL})"
# A pattern of the written call, a text of the template that tells families of one format apart, and the
# parsers. The first row that fits decides. Without a reasoning parser, the use of <think> decides on one.
_BY_CALL: list[tuple[str, str, Parsers]] = [
    (r"to=functions\.NAME", "<|channel|>", _BY_MODEL_TYPE["gpt_oss"]),
    (r'<atem:invoke name="NAME">', "", _BY_MODEL_TYPE["muse_glimmer"]),
    (r'<｜DSML｜ invoke name="NAME">', "", _BY_MODEL_TYPE["deepseek_v41"]),
    (r"<｜DSML｜function_calls>", "", _BY_MODEL_TYPE["deepseek_v32"]),
    (r"<｜DSML｜tool_calls>", "", _BY_MODEL_TYPE["deepseek_v4"]),
    (r"<｜tool▁sep｜>NAME\n```json", "", Parsers("deepseek_v3")),
    (r"<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>", "", Parsers("deepseek_v31", "deepseek_v3")),
    (_KIMI_CALL, "<think>", Parsers("kimi_k2", "kimi_k2")),
    (_KIMI_CALL, "", Parsers("kimi_k2")),
    (r'\]<\]minimax\[>\[<invoke name="NAME">', "", Parsers("minimax_m3", "minimax_m3")),
    (r'<minimax:tool_call>\s*<invoke name="NAME">', "", Parsers("minimax_m2", "minimax_m2")),
    (r"<seed:tool_call>\s*<function=NAME>", "", Parsers("seed_oss", "seed_oss")),
    (r"<tool_call(:\w+)?>NAME<tool_sep", "", Parsers("hy_v3", "hy_v3")),
    (_KEYED_CALL, "[gMASK]", Parsers("glm47", "glm45")),
    (_KEYED_CALL, "<role>ASSISTANT", Parsers("ling3", "ling3")),
    (_KEYED_CALL, "<assistant>", Parsers("poolside_v1", "poolside_v1")),
    (_KEYED_CALL, "", Parsers("glm47")),
    (r"<\|tool_call>call:NAME\{", "", Parsers("gemma4", "gemma4")),
    (_MISTRAL_CALL, "[THINK]", Parsers("mistral", "mistral")),
    (_MISTRAL_CALL, "", Parsers("mistral")),
    (r"<\|tool_call_start\|>\[NAME\(", "", Parsers("lfm2")),
    (r"<function_calls>\s*NAME\(", "", Parsers("olmo3")),
    (r'<function name="NAME">\s*<param name=', "", Parsers("minicpm5")),
    (_XML_CALL, "truncate_history_thinking", Parsers("qwen3_coder", "nemotron_v3")),
    (_XML_CALL, "", Parsers("qwen3_coder")),
    (rf"<tool_call>\s*{_JSON_CALL}", "<|start_of_role|>", Parsers("granite4")),
    (rf"<tool_call>\s*{_JSON_CALL}", "", Parsers("hermes")),
    (r'\{"name": "NAME", "parameters":', "<|start_header_id|>", Parsers("llama3_json")),
    (r"\[NAME\(", "<|header_start|>", Parsers("llama4_pythonic")),
    (r"\[NAME\(", "<|start_header_id|>", Parsers("pythonic")),
]
# The same rows for a template that writes no call for us, matched against its source. The source may tell the
# model how to call, or have marks that only one format has.
_BY_SOURCE: list[tuple[str, str, Parsers]] = [
    (r"<\|tool_call\|>", "<|start_of_role|>", Parsers("granite")),
    (r'<tool_call>(\s|\\n)*\{+\\?"name\\?":.{1,40}"arguments', "", Parsers("hermes")),
    (r"<function_calls>", "<functions>", Parsers("olmo3")),
    (r"<\|tool_calls_section_begin\|>", "<think>", Parsers("kimi_k2", "kimi_k2")),
    (r"<\|tool_calls_section_begin\|>", "", Parsers("kimi_k2")),
    (r"<｜tool▁calls▁begin｜>", "```json", Parsers("deepseek_v3")),
    (r"<minimax:tool_call>", "", Parsers("minimax_m2", "minimax_m2")),
    (r"<seed:tool_call>", "", Parsers("seed_oss", "seed_oss")),
    (r"\[TOOL_CALLS\]", "", Parsers("mistral")),
]
# vLLM accepts a forced tool_choice only if it has a parser, and then makes the model write that parser's
# format. For a model without a format of its own we use this parser, which leaves all other text unchanged.
_FOR_FORCED_CALLS = "hermes"
_MENTIONS_CALLS = re.compile(r"tools|tool_call|function", re.IGNORECASE)

_THINK = ("<think>", "</think>")
_DEEPSEEK_CALLS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
# These parsers make vLLM fail, at its start or at each request, unless their marks are in the vocabulary.
_TOOL_TOKENS: dict[str, tuple[str, ...]] = {
    "deepseek_v3": _DEEPSEEK_CALLS,
    "deepseek_v31": _DEEPSEEK_CALLS,
    "lfm2": ("<|tool_call_start|>", "<|tool_call_end|>"),
    "llama3_json": ("<|python_tag|>",),
    "mistral": ("[TOOL_CALLS]",),
}
_REASONING_TOKENS = {
    "deepseek_r1": _THINK,
    "deepseek_v3": _THINK,
    "minimax_m3": ("<mm:think>", "</mm:think>"),
    "olmo3": ("Ġ</", "</", "think", ">"),
    "poolside_v1": (*_THINK, "<assistant>"),
}


def known_parsers(
    model_type: str | None, template: str, is_token: Callable[[str], bool] = lambda _: True
) -> Parsers:
    if model_type in _BY_MODEL_TYPE:
        return _BY_MODEL_TYPE[model_type]
    if not template:
        return _WITHOUT_TEMPLATE.get(model_type or "", Parsers())
    tools, reasoning = _by_template(template)
    reasoning = reasoning or _think_parser(template)
    # If <think> is not a token, the olmo3 parser can stand in for deepseek_r1: it finds the same marks as
    # text.
    choices = [reasoning, "olmo3"] if reasoning == "deepseek_r1" else [reasoning]

    def has_its_tokens(parser: str | None, tokens: Mapping[str, tuple[str, ...]]) -> bool:
        return all(map(is_token, tokens.get(parser or "", ())))

    return Parsers(
        tools if has_its_tokens(tools, _TOOL_TOKENS) else None,
        next((choice for choice in choices if has_its_tokens(choice, _REASONING_TOKENS)), None),
    )


def choose_parsers(
    renderer: Renderer, tool_choice: str = "auto", reasoning_choice: str = "auto"
) -> tuple[Parsers, list[str]]:
    """The parsers for vLLM, and what the operator should know of them."""
    checkpoint = renderer.checkpoint
    named = checkpoint.templates
    template = (
        renderer.server_template
        or named.get("tool_use")
        or named.get("default")
        or checkpoint.processor_template
        or ""
    )
    known = known_parsers(
        checkpoint.model_type, template, lambda text: checkpoint.vocabulary.token_id(text) is not None
    )
    chosen = overridden(known, tool_choice, reasoning_choice)
    return chosen, list(_caveats(template, known, chosen))


def _caveats(template: str, known: Parsers, chosen: Parsers) -> Iterator[str]:
    if not chosen.tools:
        cause = "No tool-call parser" if known.tools else "No tool-call parser is known to fit this model"
        yield f"{cause}, so vLLM will refuse requests with tools. --tool-call-parser names one."
    elif chosen.tools == known.tools and _knows_no_calls(template):
        yield (
            "The model's template has no format for tool calls, so no parser is known to fit it. "
            f"{chosen.tools} serves only the calls that a request forces with tool_choice."
        )
    if not (known.reasoning or chosen.reasoning) and re.search(r"[<\[]/[\w:]*think", template, re.IGNORECASE):
        yield (
            "No reasoning parser is known to fit, so any thinking stays in the reply's text. "
            "--reasoning-parser names one."
        )


def _knows_no_calls(template: str) -> bool:
    """Whether this is plain ChatML, whose model has no format of calls that a parser could miss."""
    return "<|im_start|>" in template and not _MENTIONS_CALLS.search(template)


def _by_template(template: str) -> Parsers:
    if _knows_no_calls(template):
        return Parsers(_FOR_FORCED_CALLS)
    calls = "\n".join(text for text in _written_calls(template) if _NAME in text)
    for pattern, mark, parsers in _BY_CALL if calls else _BY_SOURCE:
        if mark in template and re.search(pattern.replace("NAME", _NAME), calls or template):
            return parsers
    return Parsers()


def _written_calls(source: str) -> Iterator[str]:
    """What follows the user's turn when the assistant calls a tool, in each shape that the template takes."""
    given = {"bos_token": "", "eos_token": "", "strftime_now": time.strftime, "add_generation_prompt": False}
    try:
        template = Sandbox().from_string(source, given)
    except TemplateError:
        return
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    tool = {"name": _NAME, "description": "A sample.", "parameters": schema | {"required": ["key"]}}
    for content in ("", None):
        for arguments in ({"key": "value"}, '{"key": "value"}'):
            call = {
                "id": _NAME,
                "type": "function",
                "function": {"name": _NAME, "arguments": arguments},
            }
            messages = [
                {"role": "user", "content": _QUESTION},
                {"role": "assistant", "content": content, "tool_calls": [call]},
            ]
            try:
                text = template.render(messages=messages, tools=[{"type": "function", "function": tool}])
            except Exception:  # a template is a program, and can fail in any way on a shape it does not take
                continue
            yield text.rpartition(_QUESTION)[2]


def _think_parser(template: str) -> str | None:
    """The reasoning parser for a template that uses <think>.

    Both candidates take a reply without </think> for reasoning, so a mere mention of <think> is not enough.
    """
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
