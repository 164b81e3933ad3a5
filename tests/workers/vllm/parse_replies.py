"""Run by vLLM's own Python: feeds replies to its parser classes, as its chat route does.

It reads a JSON list of models from the first file, and writes what came of their replies to the second.
"""

import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.renderers import BaseRenderer
from vllm.tokenizers import get_tokenizer


def template_arguments(request):
    if not hasattr(BaseRenderer, "resolve_chat_params"):  # before 0.36
        return request.build_chat_params(None, "auto").chat_template_kwargs
    without_defaults = SimpleNamespace(chat_template_config=None)
    return BaseRenderer.resolve_chat_params(
        without_defaults, request.build_chat_params()
    ).chat_template_kwargs


def parsed(parser_class, tokenizer, case, interval):
    """`interval` is the tokens of each event, or None for a reply that is not streamed."""
    request = ChatCompletionRequest(**case["fields"])
    arguments = template_arguments(request)
    config = SimpleNamespace(hf_text_config=SimpleNamespace(model_type=""), hf_overrides=None)

    def new_parser():
        return parser_class(tokenizer, request.tools, chat_template_kwargs=arguments, model_config=config)

    if parser_class and (parser_class.reasoning_parser_cls or request.tool_choice != "none"):
        request = new_parser().adjust_request(request)
    ids = tokenizer.encode(case["reply"], add_special_tokens=False)

    @functools.cache
    def text(count):
        return tokenizer.decode(
            ids[:count], skip_special_tokens=request.skip_special_tokens is not False
        ).rstrip("\ufffd")

    if parser_class is None:
        return "", text(len(ids)), []
    parser = new_parser()
    if interval is None:
        if hasattr(parser, "set_prompt_token_ids"):
            parser.set_prompt_token_ids(case["prompt"])
        reasoning, content, calls = parser.parse(text(len(ids)), request, True, ids)
        return reasoning or "", content or "", [[call.name, call.arguments] for call in calls or ()]
    # The first token comes alone. The one that ends the reply has an id and no text.
    sent = [*ids, tokenizer.eos_token_id]
    ends = [*range(1, len(sent), interval), len(sent)]
    reasoning, content, calls = "", "", {}
    for start, end in zip([0, *ends], ends, strict=False):
        new_text = text(end)[len(text(start)) :]
        delta = parser.parse_delta(
            new_text, sent[start:end], request, case["prompt"], finished=end == len(sent)
        )
        if delta is None:
            continue
        reasoning, content = reasoning + (delta.reasoning or ""), content + (delta.content or "")
        for piece in delta.tool_calls or ():
            call = calls.setdefault(piece.index, ["", ""])
            call[0] += piece.function and (piece.function.name or "")
            call[1] += piece.function and (piece.function.arguments or "")
    return reasoning, content, list(calls.values())


def outcomes(model):
    tokenizer = get_tokenizer(model["folder"])
    tools, reasoning = model["parsers"]
    parser_class = ParserManager.get_parser(
        tools, reasoning, bool(tools), is_harmony=tools == "openai", tokenizer=tokenizer
    )
    return {
        name: {
            str(interval): parsed(parser_class, tokenizer, case, interval) for interval in case["intervals"]
        }
        for name, case in model["cases"].items()
    }


if __name__ == "__main__":
    results = {}
    for model_name, each in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            results[model_name] = outcomes(each)
        except Exception as error:
            results[model_name] = repr(error)
    Path(sys.argv[2]).write_text(json.dumps(results))
