"""POST /tokenize and /detokenize, in vLLM's shapes."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from msgspec import Struct
from msgspec.json import encode

from warmroute.api.openai.chat import read_conversation
from warmroute.api.openai.raw_prompts import read_prompts
from warmroute.api.shapes import TokenId, invalid, read
from warmroute.errors import Fault, RequestError
from warmroute.pacing import pace
from warmroute.request import JsonObject, Request, WorkerRoute

_VALUES_AT_ONCE = 50_000
_LONGEST_DECODED_CHARS = 8 << 20  # decoding cannot be paused, and one id may give 128 characters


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


def tokenize_reply(ids: Sequence[int], context_tokens: int | None, token_strs: Iterable[str] | None) -> bytes:
    head = encode({"count": len(ids), "max_model_len": context_tokens})[:-1]
    texts = [b"null"] if token_strs is None else _array(token_strs)
    reply = io.BytesIO()  # a join would hold the pieces and the whole at once
    reply.writelines(chain([head, b',"tokens":'], _array(ids), [b',"token_strs":'], texts, [b"}"]))
    return reply.getvalue()


def check_decoded_length(ids: Sequence[int], token_text: Callable[[int], str]) -> None:
    if sum(len(token_text(id_)) * count for id_, count in Counter(ids).items()) > _LONGEST_DECODED_CHARS:
        message = f"These tokens spell more than the limit of {_LONGEST_DECODED_CHARS} characters."
        raise RequestError(message, Fault.TOO_LARGE, param="tokens")


def detokenize_reply(text: str) -> bytes:
    return encode({"prompt": text})


def _array(values: Iterable[object]) -> Iterator[bytes]:
    """Yields a JSON array in pieces, since a list would take forty bytes for each of millions of ids."""
    remaining, separator = iter(values), b""
    yield b"["
    while some := list(islice(remaining, _VALUES_AT_ONCE)):
        pace()
        yield separator + encode(some)[1:-1]
        separator = b","
    yield b"]"
