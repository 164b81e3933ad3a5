"""A weighted alias: its models' shares, and its defaults for requests."""

import msgspec

from warmroute.api.options import Sampling
from warmroute.api.shapes import Positive
from warmroute.errors import SetupError
from warmroute.request import Conversation, JsonObject, Request
from warmroute.settings import AliasSettings

# Each of these switches thinking. If a client sets one, the alias's defaults for all of them are left out.
_THINKING_ARGUMENTS = frozenset({"enable_thinking", "thinking", "thinking_mode", "reasoning_effort"})


class _Defaults(Sampling, kw_only=True, forbid_unknown_fields=True):
    """The fields have their names from Chat Completions, but apply in every dialect."""

    max_tokens: Positive | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = msgspec.field(default_factory=dict)


class WeightedAlias:
    def __init__(self, settings: AliasSettings) -> None:
        self.name = settings.name
        self.weights = {name: weight for name, weight in settings.weights.items() if weight}
        try:
            self._defaults = msgspec.convert(settings.defaults, _Defaults)
        except msgspec.ValidationError as error:
            raise SetupError(f"defaults of {settings.name}: {error}") from None
        given = settings.defaults.items()
        self._sampling = {name: value for name, value in given if name in Sampling.__struct_fields__}

    def fill_in(self, request: Request) -> None:
        """Adds the defaults. A value that the client has given stays."""
        if not request.route.generates or request.route.passes_ids:
            return
        defaults, asked = self._defaults, request.input
        request.options = self._sampling | request.options
        if defaults.max_tokens and (request.max_tokens is None or request.has_default_cap):
            request.max_tokens = defaults.max_tokens
        if isinstance(asked, Conversation):
            effort, arguments = defaults.reasoning_effort, defaults.chat_template_kwargs
            is_switched = not _THINKING_ARGUMENTS.isdisjoint(asked.template_arguments)
            if is_switched or asked.thinking is not None or asked.reasoning_effort is not None:
                effort = asked.reasoning_effort
                arguments = {
                    name: value for name, value in arguments.items() if name not in _THINKING_ARGUMENTS
                }
            request.input = msgspec.structs.replace(
                asked, reasoning_effort=effort, template_arguments=arguments | asked.template_arguments
            )
