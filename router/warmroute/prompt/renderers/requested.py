"""A template that one request brings along."""

from warmroute.prompt.control import ControlStrings
from warmroute.prompt.encoding.encoder import PromptEncoder
from warmroute.prompt.encoding.ids import Encoded
from warmroute.prompt.jinja.isolated import render_isolated
from warmroute.prompt.jinja.probes import quotes
from warmroute.prompt.jinja.template import Rendered
from warmroute.prompt.messages.chat import Chat, TemplateTraits
from warmroute.prompt.renderers.base import EncodeOptions, Format
from warmroute.prompt.renderers.templated import Prepare, TemplatedFormat, render_chat, template_variables
from warmroute.request import JsonObject

_SAMPLE = Chat(messages=[{"role": "user", "content": "Alpha"}])


class RequestedFormat(Format):
    """Its traits are not probed, since each probe would run an untrusted template once more."""

    name = TemplatedFormat.name
    revision = TemplatedFormat.revision
    finds_literals = True
    unshown = frozenset()  # as far as we know

    def __init__(
        self,
        source: str,
        controls: ControlStrings | None,
        trusted: JsonObject,
        encoder: PromptEncoder,
        prepare: Prepare | None,
    ) -> None:
        self.traits = TemplateTraits(
            has_developer_role=quotes(source, "developer"),
            inline_roles=frozenset({"system", "developer"}),
        )
        self._source = source
        self._controls = controls
        self._trusted = trusted
        self._encoder = encoder
        self._prepare = prepare

    def encode(self, chat: Chat, options: EncodeOptions) -> Encoded:
        return self._encoder.encode(*render_chat(chat, self._render), options.limit)

    def _render(self, chat: Chat) -> Rendered:
        variables = template_variables(chat)
        if self._prepare:
            variables = self._prepare(variables)
        return render_isolated(
            self._source, self._controls, self._trusted, variables, template_variables(_SAMPLE)
        )
