"""POST /tokenize and /detokenize, in vLLM's shapes."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.json import encode

from warmroute.api.openai.chat import read_conversation
from warmroute.api.openai.raw_prompts import read_prompts
from warmroute.api.shapes import TokenId, invalid, read
from warmroute.request import JsonObject, Request, WorkerRoute


class _Tokenize(Struct):
    model: str | None = None
    prompt: str | None = None
    return_token_strs: bool | None = None


class Detokenize(Struct):
    tokens: list[TokenId]
    model: str | None = None


def parse_tokenize(body: JsonObject) -> Request:
    """A request with one prompt. Its only option is `return_token_strs`."""
    fields = read(body, _Tokenize)
    is_chat = body.get("messages") is not None
    if is_chat == (fields.prompt is not None):
        raise invalid("", "Send either `prompt` or `messages`.")
    repairs: list[str] = []
    return Request(
        route=WorkerRoute.CHAT if is_chat else WorkerRoute.COMPLETIONS,
        model=fields.model,
        input=read_conversation(body, repairs) if is_chat else read_prompts(body, "prompt"),
        options={"return_token_strs": bool(fields.return_token_strs)},
        repairs=repairs,
    )


def parse_detokenize(body: JsonObject) -> Detokenize:
    return read(body, Detokenize)


def tokenize_reply(ids: Sequence[int], context_tokens: int | None, token_strs: list[str] | None) -> bytes:
    return encode(
        {"count": len(ids), "max_model_len": context_tokens, "tokens": list(ids), "token_strs": token_strs}
    )


def detokenize_reply(text: str) -> bytes:
    return encode({"prompt": text})
