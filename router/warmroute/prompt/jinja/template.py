"""A compiled chat template. Its fast, marked form is checked against plain Jinja2, the "reference".

If they ever differ, it falls back: first from the fast engine to Jinja2, and then from marking the template's
control strings to marking the content's.
"""

import logging
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.runtime import Context

from warmroute.errors import RequestError, SetupError
from warmroute.prompt.control import ControlStrings, map_strings
from warmroute.prompt.jinja.inlined import JSON_TEXTS, InliningSandbox, JsonTexts
from warmroute.prompt.jinja.marking import compile_marked
from warmroute.prompt.jinja.metering import METER, TooManyStepsError, new_meter
from warmroute.prompt.jinja.sandbox import Sandbox
from warmroute.prompt.messages.inline_thoughts import SEPARATOR, InlineThoughts
from warmroute.request import JsonObject

_log = logging.getLogger(__name__)
_SPOT_CHECK_INTERVAL = 256
_MAX_CHECKED_MESSAGES = 2000  # the reference can take quadratic time where the fast engine does not
_TAGGED = "tagged messages"  # a variable that no template can name


class Rendered(NamedTuple):
    text: str
    literal_at: Sequence[int]  # the offsets of control strings that came from content


class ChatTemplate:
    """`controls` is None when control strings in content are to become tokens, as in transformers.

    `trusted` holds the variables that the operator and the model's files give, which may be markup.
    """

    def __init__(self, source: str, controls: ControlStrings | None, trusted: JsonObject, fast: bool) -> None:
        self.source = source
        self.fallback_count = 0
        self.controls = controls
        self._trusted = trusted
        self._marked_trusted = map_strings(trusted, controls.marked) if controls else trusted
        self._unchecked_count = 0
        try:
            tree = Sandbox().parse(source)
            self.variables = frozenset(meta.find_undeclared_variables(tree))
            self._reference = Sandbox().from_string(source)
        except (TemplateError, SyntaxError, RecursionError) as error:
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise SetupError(f"The chat template is not valid Jinja{line}: {error}") from error
        self.date_formats = _date_formats(tree, self.variables)
        self.thoughts = InlineThoughts.of_template(source) if controls else None
        # The tags around a thought in an assistant's text, each with its marked form.
        self._think_tags = (
            [(tag, controls.marked(tag)) for tag in self.thoughts.tags] if controls and self.thoughts else []
        )
        self._is_fast = fast
        self._compiled = self._compile()  # None once marking has been seen to change this template's output

    @property
    def engine(self) -> str:
        return "jinja2-inlined" if self._is_fast and self._compiled else "jinja2"

    def render(self, variables: JsonObject) -> Rendered:
        variables = self._spot_checked(variables)
        try:
            return self._render(variables)
        except TooManyStepsError:
            raise
        except RequestError:
            self._check(variables, is_free_of_controls=False)
            return self._render(variables, hides_controls=True)

    def marked_pieces(self, variables: JsonObject, json_texts: JsonTexts) -> list[str] | None:
        """The output as the template yields it, with marks. None if `render` must be used instead."""
        variables = self._spot_checked(variables) | {JSON_TEXTS: json_texts}
        if (compiled := self._compiled) is None:
            return None
        try:
            return self._pieces(
                compiled, self._marked_trusted | self._with_think_tags_swapped(variables, self._think_tags)
            )
        except TooManyStepsError:
            raise
        except RequestError:
            return None

    def literal(self, text: str) -> Rendered:
        """Wraps content that is added to a prompt without passing through the template."""
        return Rendered(text, self.controls.literal_offsets(text) if self.controls else [])

    def reference_text(self, variables: JsonObject, now: datetime | None = None) -> str:
        return self._run(self._reference, self._trusted | self._dated(variables, now))

    def loop_turns(self, variables: JsonObject) -> int:
        """Counts the loop iterations of one rendering, which must be known to succeed."""
        meter = count()
        self._reference.render({**self._trusted, **self._dated(variables, None), METER: meter})
        return next(meter)

    def verify(self, samples: Iterable[JsonObject]) -> None:
        """Falls back unless these samples, which hold no control string, render as with the reference."""
        for variables in samples:
            self._check(self._with_mentions_hidden(self._dated(variables, None)), is_free_of_controls=True)

    def _spot_checked(self, variables: JsonObject) -> JsonObject:
        """Prepares the variables, and now and then checks a rendering. An interrupted check is repeated."""
        variables = self._with_mentions_hidden(self._dated(variables, None))
        self._unchecked_count += 1
        if self._unchecked_count >= _SPOT_CHECK_INTERVAL:
            self._check(variables, is_free_of_controls=False)
            self._unchecked_count = 0
        return variables

    def _render(self, variables: JsonObject, *, hides_controls: bool = False) -> Rendered:
        """`hides_controls` is for a template that raises an error if content holds a control string."""
        compiled, controls = self._compiled, self.controls
        if controls is None:
            return Rendered(self._run(compiled or self._reference, self._trusted | variables), [])
        if compiled:
            variables = self._with_think_tags_swapped(variables, self._think_tags)
            if hides_controls:
                separator = controls.mark.replace("~", "^")
                variables = map_strings(variables, lambda text: controls.break_up(text, separator))
                text = self._run(compiled, self._marked_trusted | variables).replace(separator, "")
            else:
                text = self._run(compiled, self._marked_trusted | variables)
            return Rendered(controls.unmarked(text), controls.literal_offsets(text))
        # The last fallback marks the content's control strings instead. That misses one which the template
        # forms by joining pieces of content.
        marked = map_strings(variables, lambda text: controls.break_up(text, controls.mark, unfinished=True))
        tags_back = [(new, old) for old, new in self._think_tags]
        text = self._run(self._reference, self._trusted | self._with_think_tags_swapped(marked, tags_back))
        clean = controls.unmarked(text)
        offsets = controls.marked_offsets(text)
        return Rendered(clean, [at for at in offsets if controls.pattern.match(clean, at)])

    def _with_mentions_hidden(self, variables: JsonObject) -> JsonObject:
        if not (self.thoughts and (tagged := self.thoughts.tagged(variables["messages"]))):
            return variables
        messages = list(variables["messages"])
        for at in tagged:
            content = self.thoughts.with_mentions_hidden(messages[at])
            messages[at] = messages[at] | {"content": content}
        return variables | {"messages": messages, _TAGGED: tagged}

    @staticmethod
    def _with_think_tags_swapped(variables: JsonObject, swaps: list[tuple[str, str]]) -> JsonObject:
        """Swaps the <think> tags around reasoning in an assistant's text for those that become tokens."""
        if _TAGGED not in variables:
            return variables
        (opening, new_opening), (closing, new_closing) = swaps
        messages = list(variables["messages"])
        for at in variables[_TAGGED]:
            if "reasoning" not in (message := messages[at]) and closing in message["content"]:
                thought, _, answer = message["content"].partition(closing)
                thought = thought.replace(opening, new_opening, 1)
                messages[at] = message | {"content": thought + new_closing + answer}
        return variables | {"messages": messages}

    def _check(self, variables: JsonObject, *, is_free_of_controls: bool) -> None:
        """Compares one rendering with the reference's, and falls back if they differ."""
        if len(variables.get("messages", ())) > _MAX_CHECKED_MESSAGES:
            return
        try:
            expected = self.reference_text(variables)
        except RequestError:
            return
        if self._compiled is None or self._agrees(variables, expected, is_free_of_controls):
            return
        self.fallback_count += 1
        if self._is_fast:
            self._is_fast = False
            self._compiled = self._compile()
            if self._agrees(variables, expected, is_free_of_controls):
                _log.error("The fast template engine differs from Jinja2 on this template; using Jinja2.")
                return
        self._compiled = None
        _log.error(
            "This template computes its control strings, so they cannot be marked. Those in content still "
            "stay text, but not those that the template forms out of pieces of content."
        )

    def _agrees(self, variables: JsonObject, expected: str, is_free_of_controls: bool) -> bool:
        try:
            text, literal_at = self._render(variables)
        except RequestError:
            return False
        return text == expected and not (is_free_of_controls and literal_at)

    def _compile(self) -> Template | None:
        if self.controls is None and not self._is_fast:
            return self._reference
        sandbox = InliningSandbox() if self._is_fast else Sandbox()
        if self.controls is None:
            return sandbox.from_string(self.source)
        marked = frozenset(
            name for name, value in self._trusted.items() if value != self._marked_trusted.get(name)
        )
        return compile_marked(sandbox, self.source, self.controls, marked)

    def _dated(self, variables: JsonObject, now: datetime | None) -> JsonObject:
        """Reads the clock once for all renderings of a request, in UTC so that replicas agree."""
        if "strftime_now" not in self.variables or callable(variables.get("strftime_now")):
            return variables
        return variables | {"strftime_now": (now or datetime.now(UTC)).strftime}

    def _run(self, template: Template, variables: JsonObject) -> str:
        return "".join(self._pieces(template, variables))

    def _pieces(self, template: Template, variables: JsonObject) -> list[str]:
        try:
            # Template.render, without its slow merging of the globals.
            names = {**template.environment.globals, **variables, METER: new_meter()}
            context = Context(template.environment, names, template.name, template.blocks)
            pieces = template.root_render_func(context)
            if _TAGGED in variables:
                return [piece.replace(SEPARATOR, "") for piece in pieces]
            return list(pieces)
        except TooManyStepsError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way on odd input
            reason = str(error) or type(error).__name__
            if self.controls:
                reason = self.controls.unmarked(reason)
            raise RequestError(
                f"The chat template refused the request: {reason}",
                param="messages",
                reason="The chat template refused the request.",  # its own words may quote the prompt
            ) from error


def _date_formats(tree: nodes.Template, variables: frozenset[str]) -> dict[str, str]:
    """The variables that default to today's date, with the format of each."""
    formats = {}
    for assignment in tree.find_all(nodes.Assign):
        match assignment:
            case nodes.Assign(
                target=nodes.Name(name=name),
                node=nodes.Call(node=nodes.Name(name="strftime_now"), args=[nodes.Const(value=str(spec))]),
            ) if name in variables:
                formats[name] = spec
    return formats
