"""Media that a request names by URL. The router downloads them, and its workers get only the data.

A worker would fetch any URL, from inside the operator's network. To check the URL and pass it on is not
enough, since the worker follows redirects, and a name may resolve to another address the second time.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from warmroute.errors import RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.http.downloads import download_all, refuse_private
from warmroute.gateway.inference.backend import PreparedRequest
from warmroute.gateway.inference.rendered import RenderedRequest
from warmroute.gateway.state import Gateway
from warmroute.request import Conversation, JsonObject, PromptMode

_MOST_URLS = 256
_MEDIA_FIELD = re.compile("image|video|audio")
_SCHEME = re.compile(r"\s*[a-z][a-z0-9+.-]{0,16}:", re.IGNORECASE)


async def resolve_urls(gateway: Gateway, ctx: RequestContext, prepared: PreparedRequest) -> None:
    """For a worker, puts data in the place of each URL. An upstream gets the URLs, unless one is private."""
    if not (fields := _fields_with_parts(prepared)):
        return
    allowed, urls = gateway.settings.server.private_media, list[str]()

    def note(url: str) -> str:
        if not (url.startswith("file:") and "file:" in allowed):
            urls.append(url)
        return url

    await gateway.executor.run_if_huge(ctx.body_bytes, partial(_with_urls, fields, note))
    if not urls:
        return
    if len(urls) > _MOST_URLS:
        raise RequestError(f"A request may name at most {_MOST_URLS} media by URL.")
    if not isinstance(prepared, RenderedRequest):
        await refuse_private(urls, allowed)
        return
    data_urls = await download_all(urls, allowed, partial(gateway.body_reader.hold, ctx))
    inlined = await gateway.executor.run_if_huge(
        ctx.body_bytes, partial(_with_urls, fields, lambda url: data_urls.get(url, url))
    )
    if prepared.request.route.scores_pairs:
        prepared.request.options = inlined
    else:
        prepared.prompts[0] = msgspec.structs.replace(prepared.prompts[0], worker_fields=inlined)


def _fields_with_parts(prepared: PreparedRequest) -> JsonObject:
    """The fields that the back end gets, if they can hold media."""
    request = prepared.request
    if request.route.scores_pairs:
        return request.options
    if not isinstance(request.input, Conversation):
        return {}
    if not isinstance(prepared, RenderedRequest):
        return {"messages": request.input.messages}
    return prepared.prompts[0].worker_fields if prepared.prompts[0].mode is PromptMode.WORKER else {}


def _with_urls(fields: JsonObject, replace: Callable[[str], str]) -> JsonObject:
    """A copy with each URL replaced, since the conversation cache keeps the original.

    A field holds media if it is a message, a text to score, or a list of those.
    """

    def in_message(message: Any) -> Any:
        if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
            return message
        return message | {"content": [in_part(part) if isinstance(part, dict) else part for part in parts]}

    def in_part(part: JsonObject) -> JsonObject:
        return {
            name: in_medium(name, each) if _MEDIA_FIELD.search(name) else each for name, each in part.items()
        }

    def in_medium(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {inner: in_text(inner, each) for inner, each in value.items()}
        return [in_text(name, each) for each in value] if isinstance(value, list) else in_text(name, value)

    def in_text(name: str, text: Any) -> Any:
        # Some engines take a path for a URL, and some a URL for base64.
        is_url = isinstance(text, str) and text and (name.endswith("url") or _SCHEME.match(text))
        return replace(text) if is_url and text[:5].lower() != "data:" else text

    return {
        name: list(map(in_message, value)) if isinstance(value, list) else in_message(value)
        for name, value in fields.items()
    }
