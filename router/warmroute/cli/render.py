"""`warmroute render`: the ids that chat requests become."""

import sys
from typing import Any

import click
import msgspec

from warmroute.api.body import decode_body
from warmroute.api.openai.chat import parse
from warmroute.cli.help import Command
from warmroute.cli.options import load_section, settings_options
from warmroute.cli.request_files import read_requests
from warmroute.errors import RequestError, SetupError
from warmroute.prompt.messages.chat import refuse_repairs
from warmroute.prompt.renderer import Renderer, load_renderer
from warmroute.request import Conversation, JsonObject, PromptMode
from warmroute.settings import RenderSettings


@click.command("render", cls=Command, epilog="render --model Qwen/Qwen3-8B --text request.json")
@settings_options(RenderSettings)
@click.option("--text", "with_text", is_flag=True, help="Add the prompt's text to each line.")
@click.argument("file")
def command(file: str, with_text: bool, **flags: Any) -> None:
    """Print the token ids of chat requests.

    FILE holds one JSON request, or one on each line; - is standard input. Each request gives a line of
    JSON, with "error" if it was refused.
    """
    requests = read_requests(file)
    renderer = load_renderer(load_section(RenderSettings, flags))
    if not (renderer.can_chat or renderer.settings.trust_request_chat_template):
        raise SetupError(renderer.why_no_chat())
    refused_count = 0
    for raw in requests:
        try:
            line = _describe(renderer, raw, with_text)
        except RequestError as error:
            line = {"error": error.message}
            refused_count += 1
        sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
    if refused_count:
        sys.stdout.flush()
        click.echo(f'Refused {refused_count} of {len(requests)} requests: see "error".', err=True)


def _describe(renderer: Renderer, raw: bytes, with_text: bool) -> JsonObject:
    body, repairs = decode_body(raw)
    request = parse(body).request
    assert isinstance(request.input, Conversation)
    repairs += request.repairs
    if renderer.settings.strict:
        refuse_repairs(repairs)
    prompt = renderer.render(request.input)
    if prompt.mode is PromptMode.WORKER:
        raise RequestError(
            "Only a worker can render this request (worker mode), so its ids are not known here."
        )
    line: JsonObject = {
        "token_ids": prompt.ids.tolist(),
        "usage_tokens": prompt.billed_tokens(),
        "stop_token_ids": [] if body.get("ignore_eos") else renderer.stop_ids,
        "render_version": renderer.render_version,
    }
    if repairs := repairs + prompt.repairs:
        line["repairs"] = repairs
    if with_text:
        line["text"] = renderer.checkpoint.vocabulary.decode(line["token_ids"])
    return line
