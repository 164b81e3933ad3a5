"""Finds out how a template is told whether to think, and how hard.

Templates use many variable names and words for this. We try the likely ones, and see which change the output.
A word that no template knows shows what its default branch writes.
"""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from warmroute.prompt.jinja.probes import HARMONY_EFFORTS, SAMPLE_TOOL, probe_text
from warmroute.prompt.jinja.template import ChatTemplate
from warmroute.prompt.messages import places
from warmroute.prompt.messages.chat import EFFORTS, TemplateTraits
from warmroute.prompt.messages.normalize import nearest_effort
from warmroute.request import JsonObject

_OPEN_THOUGHT = re.compile(r"([<\[][^/<>\[\]]*think[^<>\[\]]*[>\]])(\s*)\Z", re.IGNORECASE)
_CLOSED_THOUGHT = re.compile(r"[<\[]/[^/<>\[\]]*think[^<>\[\]]*[>\]]\s*\Z", re.IGNORECASE)
_OTHER_SWITCH = re.compile("(enable_|use_)?(think|thinking|reasoning)(_enabled)?")
_OTHER_EFFORT = re.compile("(reasoning|thinking|think)_(effort|strength|level)|effort")
_OFF_WORDS = ("no_think", "nothink", "no_thinking", "non_thinking", "off", "disabled", "disable", "no")
_INVERTED_SWITCH = re.compile("(disable|no|skip)_(think|thinking|reasoning)")
_BUDGET = re.compile("(think|thinking|reasoning)_budget")
_MODE = re.compile("(think|thinking|reasoning)_mode")
_MODE_WORDS = (("thinking", "chat"), ("think", "no_think"), ("on", "off"), ("enabled", "disabled"))
_STRONGEST_WORDS = frozenset({"maximum", "maximal", "highest"})
_UNKNOWN_EFFORT = "whatever"
_QUESTION = {"role": "user", "content": "Alpha"}


def fit_thinking(template: ChatTemplate, traits: TemplateTraits) -> tuple[TemplateTraits, bool]:
    """Returns the given traits unchanged, unless they would turn thinking or effort the wrong way.

    The second value says that "medium" has to be kept from the template's default, which is stronger.
    """
    probe = _Probe(template, traits)
    probe.find_switches()
    probe.find_efforts()
    probe.find_prefill()
    return probe.traits, probe.has_strong_default


def open_thought(prompt: str) -> re.Match[str] | None:
    """Matches if the prompt ends in a tag such as <think>. The groups are the tag and the space after it."""
    return _OPEN_THOUGHT.search(prompt[-64:])


def closing_of(opening: str) -> str:
    return f"{opening[0]}/{opening[1:]}"


class _Probe:
    def __init__(self, template: ChatTemplate, traits: TemplateTraits) -> None:
        self.traits = traits
        self.has_strong_default = False
        self._template = template

    def find_switches(self) -> None:
        """Finds the variables that turn thinking on and off."""
        names = filter(_OTHER_SWITCH.fullmatch, self._template.variables - {*self.traits.thinking_switches})
        found = [
            name
            for name in sorted(names)
            if "" != self._text({name: True}) != self._text({name: False}) != ""
        ]
        self.traits = replace(self.traits, thinking_switches=(*self.traits.thinking_switches, *found))
        if self._text({}) != self._text({}, thinking=False):
            return
        for on, off in self._other_switches():
            if "" != self._text(on) != self._text(off) != "":
                self.traits = replace(self.traits, when_thinking={True: on, False: off})
                return

    def _other_switches(self) -> Iterator[tuple[JsonObject, JsonObject]]:
        """Arguments that may turn thinking on, each with those that would turn it off."""
        for name in sorted(self._template.variables):
            if _INVERTED_SWITCH.fullmatch(name):
                yield {name: False}, {name: True}
            elif _BUDGET.fullmatch(name):
                yield {}, {name: 0}
            elif _MODE.fullmatch(name):
                for on, off in _MODE_WORDS:
                    if self._quotes(on) or self._quotes(off):
                        yield {name: on}, {name: off}

    def find_efforts(self) -> None:
        """Finds the variable that sets the effort, and the template's word for each level."""
        variable = self._effort_variable()
        if variable is None:
            return
        texts = {word: self._text({variable: word}) for word in (*EFFORTS, *_OFF_WORDS, _UNKNOWN_EFFORT)}
        if variable != self.traits.effort_variable:
            named = [level for level in EFFORTS if texts[level] and self._quotes(level)]
            levels = HARMONY_EFFORTS if _UNKNOWN_EFFORT in texts[_UNKNOWN_EFFORT].lower() else (*named,)
            self.traits = replace(self.traits, effort_variable=variable, efforts=levels or EFFORTS)
        off_word = self._off_word(texts)
        words = self._words(texts, off_word)
        before = {effort: nearest_effort(effort, self.traits.efforts) for effort in EFFORTS}
        if any(texts[words[effort]] != texts[before[effort]] for effort in EFFORTS):
            self.traits = replace(self.traits, effort_words=words)
        default = self._text({})
        if default == self._text({}, thinking=False) != texts[words["none"]]:
            self.traits = replace(self.traits, off_by_effort=self.traits.efforts == EFFORTS)
        if off_word and default == texts[off_word] != texts[words["medium"]]:
            self.traits = replace(self.traits, effort_when_on="medium")

    def find_prefill(self) -> None:
        """Finds whether the template leaves its opening <think> unclosed before a reply that is continued."""
        effort = self.traits.effort_words.get("high") or nearest_effort("high", self.traits.efforts)
        arguments = {self.traits.effort_variable: effort}
        if opened := open_thought(self._text(arguments)):
            reply = {"role": "assistant", "content": "Bravo"}
            text = self._text(arguments | {"add_generation_prompt": False}, more=[reply])
            header, shown, _ = text.rpartition("Alpha")[2].partition("Bravo")
            skips = bool(shown) and closing_of(opened[1]) not in header
            self.traits = replace(self.traits, prefill_skips_thought=skips)

    def _effort_variable(self) -> str | None:
        variables, usual = self._template.variables, self.traits.effort_variable
        if usual in variables:
            return usual
        names = sorted(filter(_OTHER_EFFORT.fullmatch, variables))
        return next((name for name in names if self._text({name: "low"}) != self._text({name: "high"})), None)

    def _off_word(self, texts: dict[str, str]) -> str | None:
        """The effort that turns thinking off, if any. `texts` has the template's output for each word."""
        unnamed = texts[_UNKNOWN_EFFORT]
        prints_any = _UNKNOWN_EFFORT in unnamed.lower()
        others = {texts[level] for level in EFFORTS} - {""}
        for word in (*_OFF_WORDS, "none") if prints_any else ("none", *_OFF_WORDS):
            is_beside_effort = re.search(rf"""effort[^{{}}]*['"]{word}['"]""", self._template.source)
            stands_out = texts[word] != unnamed and not prints_any
            if texts[word] and others - {texts[word]} and (is_beside_effort or stands_out):
                return word
        # Or the default branch, which "none" also takes, may be the one that does not think.
        is_off = unnamed and _thinks(unnamed) < max(map(_thinks, others), default=0)
        return "none" if is_off and texts["none"] == unnamed else None

    def _words(self, texts: dict[str, str], off_word: str | None) -> dict[str, str]:
        """Maps each of our effort levels to the word that selects the nearest of the template's."""
        off_text, unnamed = off_word and texts[off_word], texts[_UNKNOWN_EFFORT]
        named = [
            level for level in self.traits.efforts if level != "none" or off_word or texts[level] != unnamed
        ]
        # A template's default branch may name its level only in the text that it writes.
        written = _words_in(unnamed).difference(*map(_words_in, set(texts.values()) - {unnamed}))
        written |= {"max"} if written & _STRONGEST_WORDS else set()
        named = [
            level
            for level in EFFORTS
            if level in named or (level != "none" and level in written and texts[level] == unnamed)
        ]
        thinking = [level for level in named if level != "none" and texts[level] != off_text]
        # The default branch counts as "medium" if the named levels all lie on one side of that.
        ranks = [EFFORTS.index(level) - EFFORTS.index("medium") for level in thinking]
        has_room = all(rank > 0 for rank in ranks) or all(rank < 0 for rank in ranks)
        if has_room and unnamed == texts["medium"] and unnamed not in ("", off_text):
            # But not if it is known to be a level beyond another, or asking for less would think more.
            self.has_strong_default = any(
                rank > 0 and texts[level] == unnamed != texts[thinking[0]]
                for level, rank in zip(thinking, ranks, strict=True)
            )
            if not self.has_strong_default:
                thinking = sorted([*thinking, "medium"], key=EFFORTS.index)
        levels = tuple(thinking or named or EFFORTS)
        words = {effort: effort if effort in named else nearest_effort(effort, levels) for effort in EFFORTS}
        return words | {"none": off_word} if off_word else words

    def _quotes(self, word: str) -> bool:
        return bool(re.search(f"""['"]{word}['"]""", self._template.source))

    def _text(
        self, arguments: JsonObject, *, thinking: bool = True, more: list[JsonObject] | None = None
    ) -> str:
        """Renders a question with tools and without, as some templates name the effort in only one case."""
        switches: dict[str, Any] = dict.fromkeys(self.traits.thinking_switches, thinking)
        if self.traits.has_thinking_mode:
            switches["thinking_mode"] = "enabled" if thinking else "disabled"
        switches |= self.traits.when_thinking.get(thinking, {})
        messages = places.with_parts([_QUESTION, *(more or ())], self.traits)
        return "".join(
            probe_text(self._template, messages, **{"tools": tools} | switches | arguments)
            for tools in ([SAMPLE_TOOL], None)
        )


def _words_in(text: str) -> set[str]:
    return set(re.findall("[a-z]+", text.lower()))


def _thinks(text: str) -> int:
    """1 if the prompt opens a thought, -1 if it closes one, and 0 if it does neither."""
    return bool(open_thought(text)) - bool(_CLOSED_THOUGHT.search(text[-64:]))
