"""One conversation as a body of each dialect.

A message is `(role, texts)`, `("call", texts, call_ids)` or `("result", texts, call_id)`.
"""

import json

from tests.support.rendering import TOOL, assistant, call, parts, result
from warmroute.api.anthropic import messages
from warmroute.api.openai import chat, responses

FUNCTION = TOOL["function"]


def chat_body(history, with_tools):
    items = []
    for role, texts, *ids in history:
        content = texts[0] if len(texts) == 1 else parts(*texts) or None
        if role == "call":
            items.append(assistant(content, *(call(id_, json.dumps({"path": id_})) for id_ in ids[0])))
        else:
            items.append(result(content, *ids) if role == "result" else {"role": role, "content": content})
    return {"messages": items, **({"tools": [TOOL]} if with_tools else {})}


def messages_body(history, with_tools):
    items, body = [], {"max_tokens": 9}
    for role, texts, *ids in history:
        if role == "call":
            uses = [{"type": "tool_use", "id": id_, "name": "read", "input": {"path": id_}} for id_ in ids[0]]
            items.append(assistant(parts(*texts, *uses)))
        elif role == "result":
            block = {"type": "tool_result", "tool_use_id": ids[0], "content": parts(*texts)}
            items.append({"role": "user", "content": [block]})
        else:
            items.append({"role": role.replace("developer", "system"), "content": parts(*texts)})
    if len(items) > 1 and items[0]["role"] == "system":
        body["system"] = items.pop(0)["content"]
    if with_tools:
        body["tools"] = [{"name": "read", "description": "Reads.", "input_schema": FUNCTION["parameters"]}]
    return {"messages": items, **body}


def responses_body(history, with_tools):
    items = []
    for role, texts, *ids in history:
        content = [{"type": "input_text", "text": text} for text in texts]
        if role == "result":
            items.append({"type": "function_call_output", "call_id": ids[0], "output": content})
        elif texts:
            items.append({"role": role.replace("call", "assistant"), "content": content})
        for id_ in ids[0] if role == "call" else ():
            arguments = json.dumps({"path": id_})
            items.append({"type": "function_call", "call_id": id_, "name": "read", "arguments": arguments})
    return {"input": items, **({"tools": [{"type": "function", **FUNCTION}]} if with_tools else {})}


DIALECTS = {
    "chat": (chat_body, chat.parse),
    "messages": (messages_body, messages.parse),
    "responses": (responses_body, lambda body: responses.parse(body, [])),
}


def conversation_in(dialect, history, with_tools):
    write, parse = DIALECTS[dialect]
    return parse(write(history, with_tools)).request.input
