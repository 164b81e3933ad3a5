"""A request in SGLang's fields.

Only listed options pass. SGLang has fields by which a client could replace the prompt, load files or name
a host, and it ignores those that it lacks, so an option that it would not honour is refused here.
"""

import re

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.engines.info import WorkerInfo
from warmroute.fleet.engines.worker_request import Body, WorkerCall, WorkerRequest
from warmroute.request import JsonObject, PromptMode, WorkerRoute
from warmroute.routing.job import NORMAL_PRIORITY

PROMPT_IDS_OPTION = "return_prompt_token_ids"

_ID_FIELDS = {
    WorkerRoute.CHAT: b',"input_ids":',
    WorkerRoute.COMPLETIONS: b',"prompt":',
    WorkerRoute.EMBEDDINGS: b',"input":',
}
_PASSED = frozenset(
    {
        *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "ignore_eos", "logit_bias"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "skip_special_tokens"),
        *("stop", "stop_token_ids", "stop_regex", "no_stop_trim", "regex", "ebnf", "response_format"),
        *("logprobs", "top_logprobs", "parallel_tool_calls", "return_token_ids", PROMPT_IDS_OPTION),
        *("echo", "user", "encoding_format", "dimensions"),
    }
)
_UNSUPPORTED = (
    *("allowed_token_ids", "bad_words", "thinking_token_budget", "logits_processors", "logprob_token_ids"),
    *("prompt_logprobs", "use_beam_search", "return_prompt_text", "return_tokens_as_token_ids"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
    *("documents", "chat_template", "add_special_tokens", "truncate_prompt_tokens"),
)
_CHAT_FIELDS = frozenset(
    {
        *("messages", "tools", "tool_choice", "response_format", "chat_template_kwargs"),
        *("reasoning_effort", "continue_final_message"),
    }
)


def write_request(outgoing: WorkerRequest, info: WorkerInfo) -> WorkerCall:
    request, prompt = outgoing.request, outgoing.prompt
    if request.route not in _ID_FIELDS:
        raise RequestError("This model's SGLang workers do not serve this route.", param="model")
    _refuse_unsupported(outgoing, info)
    fields = _options(request.options) | chat_fields(prompt.worker_fields)
    fields["model"] = f"{outgoing.model_name}:{outgoing.adapter}" if outgoing.adapter else outgoing.model_name
    if info.priority_sign:  # a request without a priority would go last
        fields["priority"] = info.priority_sign * (outgoing.priority - NORMAL_PRIORITY)
    if request.route.generates:
        outgoing.add_generation_fields(fields)
        if request.choice_count == 1:  # `rid` becomes the reply's id, by which an operator finds the request
            kind = "chatcmpl" if request.route is WorkerRoute.CHAT else "cmpl"
            fields["rid"] = f"{kind}-{outgoing.request_id}"
    if prompt.mode is PromptMode.WORKER:
        return WorkerCall(request.route, outgoing.headers(), outgoing.encode_without_ids(fields))
    body: Body = [msgspec.json.encode(fields)[:-1], _ID_FIELDS[request.route], prompt.serialized_ids(), b"}"]
    return WorkerCall(request.route, outgoing.headers(), body)


def chat_fields(ours: JsonObject) -> JsonObject:
    return {name: value for name, value in ours.items() if name in _CHAT_FIELDS}


def _refuse_unsupported(outgoing: WorkerRequest, info: WorkerInfo) -> None:
    given = outgoing.request.options | outgoing.prompt.worker_fields
    unsupported = [name for name in _UNSUPPORTED if given.get(name) is not None and given[name] is not False]
    if outgoing.request.route is WorkerRoute.CHAT and given.get("echo"):
        unsupported.append("echo")
    if given.get("include_reasoning") is False:
        unsupported.append("include_reasoning")
    omits_generation_prompt = given.get("add_generation_prompt") is False and not given.get(
        "continue_final_message"
    )
    if omits_generation_prompt and outgoing.prompt.mode is PromptMode.WORKER:
        unsupported.append("add_generation_prompt")
    if name := next((name for name in unsupported if given[name] != []), None):
        raise RequestError(f"`{name}` is not supported by this model's SGLang workers.", param=name)
    has_parser = info.parsers is not None and info.parsers.tool is not None
    if given.get("tools") and given.get("tool_choice") != "none" and not has_parser:
        message = "The worker has no tool parser: start SGLang with --tool-call-parser."
        raise RequestError(message, param="tools")


def _options(options: JsonObject) -> JsonObject:
    fields = {name: value for name, value in options.items() if name in _PASSED and value is not None}
    if fields.get("top_k") == 0:  # both mean "all" to our clients, and only -1 does to SGLang
        fields["top_k"] = -1
    if options.get("include_stop_str_in_output"):
        fields["no_stop_trim"] = True
    return fields | _grammar(options.get("structured_outputs") or {})


def _grammar(structured: JsonObject) -> JsonObject:
    match {name: value for name, value in structured.items() if value is not None and value is not False}:
        case {"json": dict(schema), **rest} if not rest:
            return {
                "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
            }
        case {"json_object": True, **rest} if not rest:
            return {"response_format": {"type": "json_object"}}
        case {"regex": str(pattern), **rest} if not rest:
            return {"regex": pattern}
        case {"grammar": str(grammar), **rest} if not rest:
            return {"ebnf": grammar}
        case {"choice": [*choices], **rest} if choices and not rest:
            return {"regex": "|".join(re.escape(str(choice)) for choice in choices)}
        case given if not given:
            return {}
    message = (
        "For SGLang, `structured_outputs` takes one of `json` (an object), `json_object`, `regex`, "
        "`grammar` and `choice`."
    )
    raise RequestError(message, param="structured_outputs")
