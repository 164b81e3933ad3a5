"""Renders a template that a request brings in a child process, with limits on its time and memory.

The sandbox keeps a template from reaching Python, but not from looping for ever or asking for a terabyte.
"""

import contextlib
import json
import resource
import subprocess
import sys

from warmroute.errors import RequestError, SetupError
from warmroute.prompt.control import ControlStrings
from warmroute.prompt.jinja.template import ChatTemplate, Rendered
from warmroute.request import JsonObject

_MAX_SOURCE_CHARS = 256 * 1024
_MAX_ADDED_CHARS = 1024 * 1024  # beyond four times the input
_MAX_MEMORY_BYTES = 1024**3
_MAX_CPU_S = 3
_MAX_WAIT_S = 30


def render_isolated(
    source: str,
    controls: ControlStrings | None,
    trusted: JsonObject,
    variables: JsonObject,
    sample: JsonObject,
) -> Rendered:
    if len(source) > _MAX_SOURCE_CHARS:
        raise _refusal(f"chat_template is longer than {_MAX_SOURCE_CHARS} characters.")
    job = json.dumps([source, controls and sorted(controls.strings), trusted, variables, sample])
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=job.encode(),
            capture_output=True,
            timeout=_MAX_WAIT_S,
            check=True,
        )
    except subprocess.SubprocessError as error:
        raise _refusal(f"chat_template needs more than {_MAX_CPU_S} s or 1 GiB to render.") from error
    answer = json.loads(child.stdout)
    if isinstance(answer, str):
        raise _refusal(answer)
    return Rendered(*answer)


def _refusal(message: str) -> RequestError:
    return RequestError(message, param="chat_template", reason="The request's own template failed.")


def _answer(job: str) -> Rendered | str:
    source, strings, trusted, variables, sample = json.loads(job)
    try:
        template = ChatTemplate(
            source, None if strings is None else ControlStrings(strings), trusted, fast=False
        )
        template.verify([sample])
        rendered = template.render(variables)
        rendered.text.encode()  # a Jinja literal can spell a lone surrogate
    except (RequestError, SetupError, UnicodeError) as error:
        return str(error)[:1000].encode(errors="replace").decode()
    if len(rendered.text) > 4 * len(job) + _MAX_ADDED_CHARS:
        return "chat_template writes far more text than the request holds."
    return rendered._replace(literal_at=list(rendered.literal_at))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_MAX_CPU_S, _MAX_CPU_S))
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    json.dump(_answer(sys.stdin.read()), sys.stdout)
