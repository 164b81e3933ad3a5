"""GET /v1/models: each entry has the fields of both OpenAI's and Anthropic's."""

from datetime import UTC, datetime

from warmroute.request import JsonObject


def model_entry(
    name: str, created_s: int, context_tokens: int | None, parent: str | None = None
) -> JsonObject:
    """`parent` is the base model of an alias or an adapter."""
    return {
        "id": name,
        "object": "model",
        "created": created_s,
        "owned_by": "warmroute",
        "root": parent or name,
        "parent": parent,
        "max_model_len": context_tokens,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": context_tokens,
    }


def model_list(entries: list[JsonObject]) -> JsonObject:
    return {
        "object": "list",
        "data": entries,
        "has_more": False,
        "first_id": entries[0]["id"] if entries else None,
        "last_id": entries[-1]["id"] if entries else None,
    }
