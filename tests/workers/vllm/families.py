"""For each shared template: a stand-in vocabulary with its marks, and the replies that its model writes."""

import functools
import json
import re

from tests.support.models import tiny_model
from tests.support.rendering import (
    assistant,
    harmony_renderer,
    render,
    renderer_for,
    result,
    template_index,
    template_source,
    user,
)
from warmroute.prompt.jinja.template import ChatTemplate

THOUGHT, TEXT, ANSWER = "Let me think.", "It is noon in Oslo.", '{"city": "Oslo", "rain": true}'
# Text that begins as some family's calls do.
LOOK_ALIKES = ["[1] is the first source.", '{"name": "Ada", "born": 1815}']
CALL = ["get_time", {"city": "Oslo", "days": 2}]
SCHEMA = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "When."},
}
TOOL = {
    "name": "get_time",
    "description": "The time.",
    "parameters": {"type": "object", "properties": SCHEMA},
}
TOOLS = [{"type": "function", "function": TOOL}]

_DEEPSEEK = "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜> <｜User｜> <｜Assistant｜> <think> </think>"
_KEYED = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"
_HY = "think tool_calls tool_call arg_key arg_value"
# The marks that are tokens, the end of a turn first. index.json has them for the other templates.
_MORE = {
    "deepseek-r1-distill": _DEEPSEEK,
    "deepseek-v4": f"{_DEEPSEEK} ｜DSML｜",
    "devstral-small": "</s> <s> [INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS]",
    "hy3": "<｜hy_eos:opensource｜> <tool_sep:opensource> "
    + " ".join(f"<{slash}{name}:opensource>" for name in _HY.split() for slash in ("", "/")),
    "laguna": f"</assistant> <assistant> {_KEYED}",
    "lfm2.5": "<|im_end|> <|im_start|> <|tool_call_start|> <|tool_call_end|> <think> </think>",
    "ling-3": f"<|role_end|> <role> </role> {_KEYED}",
    "llama-3.1-json": "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
    "minicpm5": "<|im_end|> <|im_start|> <think> </think> <function </function> <param </param>",
    "olmo-3-instruct": "<|im_end|> <|im_start|> <function_calls> </function_calls>",
    "olmo-3-think": "<|im_end|> <|im_start|>",
}
# Tokens of the real vocabulary that the template does not spell.
_UNSPELLED = {"llama-3.2": ["<|python_tag|>"]}
# These tell the model how to call, or have a field of their own for calls, and write none from `tool_calls`.
_CALLS = {
    "granite-3.3": '<|tool_call|>[{"name": "get_time", "arguments": {"city": "Oslo", "days": 2}}]',
    "more/olmo-3-think": '<function_calls>get_time(city="Oslo", days=2)</function_calls>',
}
_OPEN_THOUGHT = re.compile(r"<(think[^<>]*)>\s*\Z")
_TURN_END = re.compile(
    r"<\|(im_end|eot_id|eot|end|end_of_text|endoftext|role_end|observation|return|call|tool_response)\|?>"
    r"|<｜(end▁of|hy_eos|tool▁outputs)|</s>|</assistant>|\[e~\[|<turn\|>|<end_of_turn>"
)


def stand_in(name, folder):
    """A model with the template, whose added tokens are the family's and no others."""
    if name == "gpt-oss":  # its parser takes no other vocabulary
        return harmony_renderer()
    if entry := template_index().get(name):
        marks = [*filter(None, [entry["eos_token"]]), *entry["control_tokens"], *_UNSPELLED.get(name, ())]
        plain = entry["not_flagged_special"]
    else:
        marks, plain = _MORE[name.removeprefix("more/")].split(), None
    if plain is None:  # as in the vocabularies that we have, the marks inside a reply are not special
        plain = [
            mark for mark in marks if re.search("think|tool_(call|sep)|arg_|function_|DSML|minimax", mark)
        ]
    named = {"eos_token": marks[0], "bos_token": marks[0], "pad_token": None}
    config = {"vocab_size": 1024, "eos_token_id": None}
    suffix = {"token_suffix": ":opensource"} if name == "more/hy3" else {}
    words = ["</"] * (name == "more/olmo-3-think")
    tiny_model(
        folder, template=template_source(name), words=words, tokenizer_config=named | suffix, config=config
    )
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, sample = definition["model"]["vocab"], definition["added_tokens"][0]
    for token in definition["added_tokens"]:
        vocabulary[f"unused{token['id']}"] = vocabulary.pop(token["content"])
    definition["added_tokens"] = [
        sample | {"id": id_, "content": mark, "special": mark not in plain}
        for id_, mark in enumerate(dict.fromkeys(marks), len(vocabulary))
    ]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return renderer_for(folder, fast_engines=False)


def cases(name, renderer, parsers):
    """Each request as the router sends it, what the model writes, and what the client must get."""
    question, found = user("What time is it?"), {}

    def add(case, prompt, reply, expected):
        found[case] = {"prompt": prompt.ids.tolist(), "fields": prompt.worker_fields, "reply": reply}
        found[case]["intervals"] = (
            [None, *range(1, 9), 16, 32, 128] if case == "call" else [None, 1, 4, 16, 128]
        )
        found[case]["expected"] = [THOUGHT * (THOUGHT in reply), *expected]

    least = TOOLS if name == "hermes-3-tool-use" else None  # it is only for requests with tools
    for tools in [least, TOOLS] if parsers.tools else [least]:
        prompt = render(renderer, question, tools=tools)
        for at, text in enumerate([TEXT, ANSWER, *LOOK_ALIKES]):
            add(f"text {at}" + " with tools" * bool(tools), prompt, _written(name, text, tools), [text, []])
        if tools and CALL[0] in (reply := _written(name, _CALLS.get(name), tools)):
            add("call", prompt, reply, ["", [CALL]])
    continuing = {"continue_final_message": True, "add_generation_prompt": False}
    begun = render(renderer, question, assistant("It is"), tools=least, **continuing)
    add("continued", begun, " noon.", ["noon.", []])
    return found


@functools.cache
def _template(name):
    return ChatTemplate(template_source(name), None, {"bos_token": "", "eos_token": "</s>"}, fast=False)


def _shared_length(first, second):
    return next(length for length in range(len(first), -1, -1) if second.startswith(first[:length]))


def _written(name, text, tools):
    """What the template itself writes for a reply with this text, or else a call, after the prompt."""
    template = _template(name)

    def text_of(*more):
        messages = [user("What time is it?"), *more]
        return template.reference_text(
            {"messages": messages, "tools": tools, "add_generation_prompt": not more}
        )

    prompt = text_of()
    if text is None:
        is_old = name in ("deepseek-v3", "deepseek-r1", "deepseek-v3.1", "more/deepseek-r1-distill")
        function = {"name": CALL[0], "arguments": json.dumps(CALL[1]) if is_old else CALL[1]}
        call_id = "functions.get_time:0" if name.startswith("kimi") else "abcdefghi"
        reply = assistant(None if is_old else "", {"id": call_id, "type": "function", "function": function})
        whole = text_of(reply, result("Noon.", call_id) | {"name": CALL[0]})
    else:
        whole = text_of(assistant(text))
    if opened := _OPEN_THOUGHT.search(prompt):
        closing = f"</{opened[1]}>"
        rest = whole[_shared_length(prompt[: opened.start()], whole) :]
        return THOUGHT + closing + _TURN_END.split(rest)[0].rpartition(closing)[2].rstrip()
    shared = _shared_length(prompt, whole)
    if name == "gemma-4":  # its prompt ends with an empty thought, which its history leaves out
        shared = prompt.rindex("<|channel>")
    rest = _TURN_END.split(whole[shared:])[0].rstrip()
    if name in ("smollm3", "more/minicpm5"):  # they open a thought by themselves, which history leaves out
        rest = "<think></think>" + rest
    if name == "deepseek-v3" and text is None:  # its history leaves the section of calls open
        rest = rest.removesuffix("<｜tool▁calls▁end｜>") + "<｜tool▁calls▁end｜>"
    return re.sub(r"\A\s*<think>\s*</think>", f"<think>\n{THOUGHT}\n</think>", rest)
