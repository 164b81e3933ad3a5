"""POST /v1/rerank and /score, in vLLM's shapes. One worker gets all the pairs of a request."""

from functools import partial
from typing import Any

from msgspec import Struct

from warmroute.api.dialect import ParsedRequest
from warmroute.api.openai.aggregate import Aggregator
from warmroute.api.options import Envelope, Truncation, forward_all
from warmroute.api.shapes import MAX_PROMPTS, Natural, field_names, invalid, missing, read
from warmroute.request import JsonObject, PlainPrompts, WorkerRoute

# The names that vLLM accepts for the two texts of a pair. Every version accepts the first.
_FIELD_PAIRS = (("text_1", "text_2"), ("queries", "documents"), ("queries", "items"), ("data_1", "data_2"))


class _Part(Struct):
    type: str
    text: str | None = None


class _Parts(Struct):
    content: list[_Part]


class _Options(Struct):
    top_n: Natural | None = None
    return_documents: bool | None = None
    max_tokens_per_query: Natural | None = None
    max_tokens_per_doc: Natural | None = None
    instruction: str | None = None
    chat_template_kwargs: JsonObject | None = None
    use_activation: bool | None = None
    user: str | None = None


_CONSUMED = field_names(Envelope)
_KNOWN = field_names(_Options, Truncation).union(["query"], *_FIELD_PAIRS)


def parse_rerank(body: JsonObject) -> ParsedRequest:
    if isinstance(body.get("query"), list):
        raise invalid("query", "Expected one query.")
    if isinstance(documents := body.get("documents"), list):
        body = {**body, "documents": list(map(_unwrapped, documents))}
    return _call(WorkerRoute.RERANK, body, "query", "documents")


def parse_score(body: JsonObject) -> ParsedRequest:
    first, second = next(
        (sides for sides in _FIELD_PAIRS if all(side in body for side in sides)), _FIELD_PAIRS[0]
    )
    call = _call(WorkerRoute.SCORE, body, first, second)
    options = call.request.options
    options["text_1"], options["text_2"] = options.pop(first), options.pop(second)
    return call


def _call(route: WorkerRoute, body: JsonObject, first: str, second: str) -> ParsedRequest:
    envelope = read(body, Envelope)
    read(body, _Options)
    read(body, Truncation)
    queries, documents = _texts(body, first), _texts(body, second)
    if len(queries) not in (1, len(documents)):
        raise invalid(first, f"Expected one entry, or as many as `{second}` has.")
    repairs: list[str] = []
    # The worker never sees this text, which only estimates the request's cost. A query counts once, and not
    # once for each document, so that a small body cannot make the router do a lot of work.
    prompts = PlainPrompts(prompts=["\n".join([*queries, *documents, ""])], add_special_tokens=False)
    request = envelope.request(route, prompts, forward_all(body, _CONSUMED, _KNOWN, repairs), repairs)
    return ParsedRequest(request, partial(Aggregator, request))


def _unwrapped(document: Any) -> Any:
    """Cohere's and Jina's clients may wrap a document's text in an object."""
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document


def _texts(body: JsonObject, name: str) -> list[str]:
    given = body.get(name)
    if given is None:
        raise missing(name)
    if isinstance(given, list) and not 0 < len(given) <= MAX_PROMPTS:
        raise invalid(name, f"There are {len(given)} entries; it takes 1 to {MAX_PROMPTS}.")
    entries: Any = read(given, str | _Parts | list[str | _Parts], name)  # type: ignore[arg-type]
    return [
        entry if isinstance(entry, str) else "".join(part.text or "" for part in entry.content)
        for entry in (entries if isinstance(entries, list) else [entries])
    ]
