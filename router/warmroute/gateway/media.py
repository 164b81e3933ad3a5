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
    if not isinstance(prepared, RenderedRequest):
        if urls := await _urls_in(gateway, ctx, fields):
            await refuse_private(urls, gateway.settings.server.private_media)
        return
    inlined, request = await inline_urls(gateway, ctx, fields), prepared.request
    if request.route.scores_pairs:
        request.options = inlined
    elif request.route.passes_ids:
        request.options["content_parts"] = [part["image"] for part in inlined["parts"]["content"]]
    elif inlined is not fields:
        prepared.prompts[0] = msgspec.structs.replace(prepared.prompts[0], worker_fields=inlined)


async def inline_urls(gateway: Gateway, ctx: RequestContext, fields: JsonObject) -> JsonObject:
    if not (urls := await _urls_in(gateway, ctx, fields)):
        return fields
    allowed = gateway.settings.server.private_media
    data_urls = await download_all(urls, allowed, partial(gateway.body_reader.hold, ctx))
    return await gateway.executor.run_if_huge(
        ctx.body_bytes, partial(_with_urls, fields, lambda url: data_urls.get(url, url))
    )


async def _urls_in(gateway: Gateway, ctx: RequestContext, fields: JsonObject) -> list[str]:
    allowed, urls = gateway.settings.server.private_media, list[str]()

    def note(url: str) -> str:
        if not (url.startswith("file:") and "file:" in allowed):
            urls.append(url)
        return url

    await gateway.executor.run_if_huge(ctx.body_bytes, partial(_with_urls, fields, note))
    if len(urls) > _MOST_URLS:
        raise RequestError(f"A request may name at most {_MOST_URLS} media by URL.")
    return urls


def _fields_with_parts(prepared: PreparedRequest) -> JsonObject:
    """The fields that the back end gets, if they can hold media."""
    request = prepared.request
    if request.route.scores_pairs:
        return request.options
    if request.route.passes_ids and (parts := request.options.get("content_parts")):
        return {"parts": {"content": [{"image": part} for part in parts]}}  # in the shape of a message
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
        # Some engines read a file path in a URL field, or fetch a URL in a base64 field, so both count.
        is_url = isinstance(text, str) and text and (name.endswith("url") or _SCHEME.match(text))
        return replace(text) if is_url and text[:5].lower() != "data:" else text

    return {
        name: list(map(in_message, value)) if isinstance(value, list) else in_message(value)
        for name, value in fields.items()
    }
