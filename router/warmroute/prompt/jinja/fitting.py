"""Finds how messages must be shaped so that a template shows all their text, once and in order.

A chat template is written for tidy conversations, and agents send others: two user messages in a row, a
system message in mid-conversation, content as a list of parts. A template may raise an error on these. Worse,
it may silently drop, repeat or move a text. We keep no list of models. Instead we test each template when it
loads, and record what it needs as `TemplateTraits`, which messages/ then applies to every request:

1. probes.py makes a first guess at the traits, and thinking.py adds those for reasoning.
2. histories.py supplies about sixty test conversations, the plainest first. Each is normalized under the
   current traits, as a request would be, and rendered.
3. tracing.py puts a numbered tag on every text, so the output shows each "flaw": a text that was lost,
   repeated, moved, or printed as a Python list.
4. For a conversation with flaws we try "remedies", the least intrusive first. A remedy changes one trait,
   such as "merge two replies in a row". It is kept if it leaves fewer flaws, and breaks no conversation
   that already passed. A template that needs no remedy thus keeps exactly the prompts that it gives.

What no remedy fixes is a "gap", and is reported to the operator. If a gap is silent, `TemplatedFormat` traces
every request in the same way, and refuses one whose text would be affected.

The order of the conversations and of the remedies decides the traits, and so the ids. A change that alters
any template's prompts needs a new revision in selection.py.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from warmroute.errors import RequestError
from warmroute.prompt.jinja import histories
from warmroute.prompt.jinja.probes import SAMPLE_TOOL, in_order, probe_text, probe_variables
from warmroute.prompt.jinja.template import ChatTemplate
from warmroute.prompt.jinja.tracing import Flaw, FlawKind, Trace
from warmroute.prompt.messages import places
from warmroute.prompt.messages.chat import TemplateTraits
from warmroute.prompt.messages.content import text_part
from warmroute.prompt.messages.normalize import normalize
from warmroute.request import Conversation, JsonObject

_TURN_REMEDIES = (
    *("named_results", "joins_replies", "needs_turn", "needs_user", "user_first"),
    *("alternates_past_calls", "joins_calls", "separates_calls"),
)
_FILLER = "Go on."  # for a template that refuses or skips an empty user message


class Fit(NamedTuple):
    traits: TemplateTraits
    gaps: list[str]  # what no remedy fixed, in words for the operator
    known_flaws: frozenset[FlawKind]  # the flaws that remain silently, so each request must be checked
    changes_prompts: bool  # whether fitting changed the text of a conversation that rendered before
    unshown_of_calls: tuple[str, ...] = ()  # the fields that the template leaves out of a message with calls


class _Outcome(NamedTuple):
    text: str  # empty if the template refused
    flaws: list[Flaw]

    @property
    def flaw_count(self) -> int:
        """A refusal counts as worse than any number of flaws."""
        return len(self.flaws) if self.text else 1 << 30


def fit_traits(template: ChatTemplate, traits: TemplateTraits, *, with_tools: bool, fixed_roles: bool) -> Fit:
    """`fixed_roles` is true if --system-messages has decided where later system messages go."""
    return _Fitting(template, traits, with_tools, fixed_roles).run()


class _Fitting:
    def __init__(
        self, template: ChatTemplate, traits: TemplateTraits, with_tools: bool, fixed_roles: bool
    ) -> None:
        self._template = template
        self._given = self._traits = traits
        self._tools = [SAMPLE_TOOL] if with_tools else None
        self._fixed_roles = fixed_roles
        self._passing: list[str] = []

    def run(self) -> Fit:
        self._fit_to({histories.GREETING: ""})
        greeting = self._try(histories.GREETING, self._traits)
        if not greeting.text or greeting.flaws.count(Flaw(FlawKind.LOST, "user")) > 1:
            # The template cannot render even the simplest chat, so there is nothing to fit.
            verb = "does not show" if greeting.text else "refuses"
            gap = f"{verb} even a greeting {'with' if self._tools else 'without'} tools"
            return Fit(self._traits, [gap], frozenset(), False)
        tried = dict(histories.PLAIN)
        self._fit_to(tried)
        self._fit_spacing()
        gaps = []
        self._fit_to({histories.RESULT: ""})
        result = self._try(histories.RESULT, self._traits)
        if not result.text or Flaw(FlawKind.LOST, "tool") in result.flaws:
            self._traits = replace(self._traits, shows_results=False)
            gaps.append("shows no tool results, so a conversation that has one is refused")
        else:
            self._fit_calls()
            self._fit_to(histories.WITH_CALLS)
            self._fit_text_beside_calls()
            self._avoid_name_searches()
            tried |= histories.WITH_CALLS
        known_flaws: set[FlawKind] = set()
        for pattern, name in tried.items():
            if pattern not in self._passing and (outcome := self._try(pattern, self._traits)).flaw_count:
                known_flaws.update(flaw.kind for flaw in outcome.flaws)
                gaps.append(f"{outcome.flaws[0].describe()} in {name}" if outcome.text else f"refuses {name}")
        # Not flaws: repeats in a template that repeats even a greeting, which is on purpose, and moves that
        # the operator accepted with --system-messages.
        known_flaws -= {flaw.kind for flaw in greeting.flaws} & {FlawKind.REPEATED}
        known_flaws -= {FlawKind.MOVED} if self._fixed_roles else set()
        return Fit(
            self._traits, gaps, frozenset(known_flaws), self._changes_prompts(tried), self._unshown_of_calls()
        )

    def _fit_to(self, names: dict[str, str]) -> None:
        """Applies remedies until each of these conversations passes, or no remedy helps."""
        for pattern in names:
            flaw_count = self._try(pattern, self._traits).flaw_count
            while flaw_count and (better := self._best_remedy(pattern, flaw_count)):
                self._traits, flaw_count = better
            if not flaw_count:
                self._passing.append(pattern)

    def _best_remedy(self, pattern: str, flaw_count: int) -> tuple[TemplateTraits, int] | None:
        """The traits under the first remedy that removes all flaws, or else the most, with the flaws left."""
        best = None
        for changes in self._remedies():
            traits = replace(self._traits, **changes)
            if traits == self._traits or (new_count := self._try(pattern, traits).flaw_count) >= flaw_count:
                continue
            if not any(self._try(passing, traits).flaw_count for passing in self._passing):
                best, flaw_count = (traits, new_count), new_count
                if not new_count:
                    break
        return best

    def _remedies(self) -> Iterator[dict[str, Any]]:
        traits = self._traits
        for place in places.PLACES:
            yield {"string_places": traits.string_places | {place}}
        for place in places.PLACES:
            yield {"part_places": traits.part_places | {place}}
        for role in ("user", "tool"):
            yield {"no_user_after": traits.no_user_after | {role}}
        yield {"parallel_calls": False}
        if not self._fixed_roles:
            yield {"results_follow_calls": True}
            yield {"inline_roles": traits.inline_roles - {"developer"}}
            yield {"inline_roles": frozenset()}
        yield {"has_developer_role": False}
        # Joining a reply to a call would hide its text from a template that shows none beside calls.
        turns = [name for name in _TURN_REMEDIES if name != "joins_calls" or self._shows_text_beside_calls()]
        yield from ({name: True} for name in turns)
        yield from ({name: True, "filler": _FILLER} for name in turns)
        for role in ("user", "assistant"):
            yield {"results_before": traits.results_before | {role}}
        yield {"system_in_user": True}
        for role in ("user", "assistant"):
            yield {"no_result_after": traits.no_result_after | {role}}

    def _shows_text_beside_calls(self) -> bool:
        return "Beside" in self._loop_with_text(self._traits)

    def _fit_text_beside_calls(self) -> None:
        """Gemma 4's template takes that text for the answer to the results, and ends the turn after it.

        The model would then have no turn to write in.
        """
        parted = replace(self._traits, text_before_calls=True)
        if (
            in_order(self._loop_with_text(self._traits), "Outcome", "Beside")
            and in_order(self._loop_with_text(parted), "Beside", "Outcome")
            and not any(self._try(passing, parted).flaw_count for passing in self._passing)
        ):
            self._traits = parted

    def _loop_with_text(self, traits: TemplateTraits) -> str:
        question, call, result = histories.messages_of(histories.RESULT)
        return self._text([question, call | {"content": "Beside"}, result | {"content": "Outcome"}], traits)

    def _unshown_of_calls(self) -> tuple[str, ...]:
        if not self._traits.shows_results:  # such a conversation is refused
            return ()
        shows_calls = "Echo0" in self._text(histories.messages_of(histories.RESULT), self._traits)
        is_shown = {"tool_calls": shows_calls, "content": self._shows_text_beside_calls()}
        return tuple(field for field in is_shown if not is_shown[field])

    def _fit_spacing(self) -> None:
        """Some templates put a space after each part of the system message, or trim each part."""
        question = {"role": "user", "content": "Charlie"}
        parted, whole = (
            self._text([{"role": "system", "content": content}, question], self._traits)
            for content in ([text_part("Alpha"), text_part("Bravo")], "Alpha\nBravo")
        )
        if "Bravo " in parted and "Bravo " not in whole:
            self._traits = replace(self._traits, string_places=self._traits.string_places | {"system"})
        broken = question | {"content": [text_part("Alpha\n"), text_part("Bravo")]}
        if "AlphaBravo" in self._text([*histories.messages_of("ua"), broken], self._traits):
            self._traits = replace(self._traits, trims_parts=True)

    def _fit_calls(self) -> None:
        """Detects a template that shows only one of two parallel calls, or names a tool only in its id."""
        twice = self._text(histories.messages_of("uprr"), self._traits)
        if ("Echo0" in twice) != ("Echo1" in twice):
            self._traits = replace(self._traits, parallel_calls=False)
        loop = self._text(histories.messages_of(histories.RESULT), self._traits, declares_tools=False)
        if "call_1_0" in loop and "Echo0" in loop and "look_up" not in loop:  # only the id can name the tool
            self._traits = replace(self._traits, kimi_call_ids=True)

    def _avoid_name_searches(self) -> None:
        """Gives results their tool's name, if the template would search the whole conversation for it."""
        loop, named = histories.messages_of("u" + "cr" * 24), replace(self._traits, named_results=True)
        if "" != self._text(loop, self._traits) == self._text(loop, named):
            before, after = (
                self._template.loop_turns(probe_variables(self._shaped(loop, traits), {"tools": self._tools}))
                for traits in (self._traits, named)
            )
            if after < before / 2:
                self._traits = named

    def _changes_prompts(self, tried: dict[str, str]) -> bool:
        if self._traits == self._given:
            return False
        pairs = (
            [self._text(histories.messages_of(pattern), traits) for traits in (self._given, self._traits)]
            for pattern in tried
        )
        return self._traits.trims_parts or any(old and new and old != new for old, new in pairs)

    def _try(self, pattern: str, traits: TemplateTraits) -> _Outcome:
        try:
            trace = Trace(self._shaped(histories.messages_of(pattern), traits))
        except RequestError:
            return _Outcome("", [])
        text = probe_text(self._template, trace.messages, tools=self._tools)
        return _Outcome(text, trace.flaws(text) if text else [])

    def _text(
        self, messages: list[JsonObject], traits: TemplateTraits, *, declares_tools: bool = True
    ) -> str:
        shaped = self._shaped(messages, traits)
        return probe_text(self._template, shaped, tools=self._tools if declares_tools else None)

    @staticmethod
    def _shaped(messages: list[JsonObject], traits: TemplateTraits) -> list[JsonObject]:
        chat = normalize(Conversation(messages=messages), traits, frozenset(), strict=False)
        return places.with_parts(chat.messages, traits)
