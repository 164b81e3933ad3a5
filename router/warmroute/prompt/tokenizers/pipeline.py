"""The normalizers and pre-tokenizers of a tokenizer.json, and where they allow text to be cut."""

import re
import string
from collections.abc import Iterable, Mapping

import msgspec

from warmroute.prompt.model.vocabulary import CutRule, LeadingMarker
from warmroute.prompt.tokenizers import patterns
from warmroute.request import JsonObject

SPACE_MARK = "▁"
NFC = {"type": "NFC"}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
PREPEND_MARK = {"type": "Prepend", "prepend": SPACE_MARK}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}

# Keys that only newer releases of `tokenizers` write, with the values that older ones imply.
_DEFAULTS: dict[str, JsonObject] = {
    "ByteLevel": {"use_regex": True},
    "Split": {"invert": False},
    "Metaspace": {"split": True, "prepend_scheme": "always"},
}
_WITHOUT_EFFECT_ON_IDS = ("trim_offsets", "str_rep")
_ALPHANUMERIC = string.digits + string.ascii_letters


class Pipeline(msgspec.Struct, frozen=True):
    normalizers: list[JsonObject]
    pre_tokenizers: list[JsonObject]

    @classmethod
    def of(cls, definition: JsonObject) -> "Pipeline":
        """Reads the steps into one canonical form, whichever release of `tokenizers` wrote them."""
        return cls(
            _steps(definition.get("normalizer"), "normalizers"),
            _steps(definition.get("pre_tokenizer"), "pretokenizers"),
        )

    @classmethod
    def byte_level(cls, splits: Iterable[str], *, nfc: bool) -> "Pipeline":
        steps: list[JsonObject] = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splits
        ]
        return cls([NFC] if nfc else [], [*steps, BYTE_LEVEL])

    def definition(self) -> JsonObject:
        steps = [{"trim_offsets": False, **s} if s["type"] == "ByteLevel" else s for s in self.pre_tokenizers]
        return {
            "normalizer": _sequence(self.normalizers, "normalizers"),
            "pre_tokenizer": _sequence(steps, "pretokenizers"),
        }

    def without_leading_marker(self) -> "tuple[Pipeline, LeadingMarker | None]":
        """Splits off the step that puts a space or "▁" before a text, if we can apply that step ourselves."""
        first, *others = self.pre_tokenizers or [{"type": None}]
        if self.normalizers == [PREPEND_MARK, MARK_SPACES]:
            return Pipeline([MARK_SPACES], self.pre_tokenizers), LeadingMarker(SPACE_MARK)
        if self.normalizers not in ([], [NFC]):
            return self, None
        if first["type"] == "Metaspace" and first["prepend_scheme"] != "never":
            mark = first["replacement"]
            bare = Pipeline(self.normalizers, [{**first, "prepend_scheme": "never"}, *others])
            return bare, LeadingMarker(mark, (" ", mark), first["prepend_scheme"] == "first")
        if first["type"] == "ByteLevel" and first["add_prefix_space"]:
            bare = Pipeline(self.normalizers, [{**first, "add_prefix_space": False}, *others])
            return bare, LeadingMarker(" ", (" ",))
        return self, None

    def marks_only_the_start(self) -> bool:
        return any(step.get("prepend_scheme") == "first" for step in self.pre_tokenizers)

    def cut_rule(self, model: JsonObject) -> CutRule | None:
        """Where text can be cut, for a pipeline that adds no leading marker."""
        if model.get("type", "BPE") != "BPE" or "merges" not in model:
            return None
        if self.normalizers in ([], [NFC]) and (splits := self.byte_level_splits()):
            return patterns.cut_rule_for(splits)
        looks_at_whole_words = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
        if self._only_marks_spaces() and not any(model.get(key) for key in looks_at_whole_words):
            return _unmerged_pairs(model["vocab"])
        return None

    def byte_level_splits(self) -> list[str] | None:
        """The patterns in the order they apply, if all the pipeline does is split by them and map bytes."""
        *steps, last = self.pre_tokenizers or [{"type": None}]
        if last["type"] != "ByteLevel" or last["add_prefix_space"]:
            return None
        splits = []
        for step in steps:
            if step["type"] == "Digits":
                splits.append(patterns.DIGIT if step["individual_digits"] else patterns.NUMBER)
            elif step["type"] == "Split" and _isolates_matches(step):
                splits.append(step["pattern"]["Regex"])
            else:
                return None
        return [*splits, patterns.GPT2] if last["use_regex"] else splits

    def _only_marks_spaces(self) -> bool:
        """True of SentencePiece's BPE models, which run merges over a whole stretch of text."""
        if self.normalizers == [MARK_SPACES]:
            # Gemma splits on spaces, of which none is left by then.
            return all(
                step.get("pattern") == {"String": " "} and not step["invert"] for step in self.pre_tokenizers
            )
        shapes = [(s["type"], s.get("replacement"), s.get("prepend_scheme")) for s in self.pre_tokenizers]
        return not self.normalizers and shapes == [("Metaspace", SPACE_MARK, "never")]


def _isolates_matches(split: JsonObject) -> bool:
    pattern, behaviour = split["pattern"].get("Regex"), (split["behavior"], split["invert"])
    # Phi-4 and others drop what does not match, under a pattern that matches everything.
    drops_nothing = behaviour == ("Removed", True) and pattern in (patterns.LLAMA3, patterns.O200K)
    return pattern is not None and (behaviour == ("Isolated", False) or drops_nothing)


def _unmerged_pairs(vocab: Mapping[str, int]) -> CutRule | None:
    """Allows a cut between two characters that no token holds side by side, as no merge can join them."""
    if any(character not in vocab for character in _ALPHANUMERIC):
        return None
    tokens = "\0".join(vocab)
    joined = re.findall(f"[{_ALPHANUMERIC}][{SPACE_MARK}\n]", tokens)
    pairs = frozenset(pair.replace(SPACE_MARK, " ") for pair in joined)
    with_symbols = frozenset(re.findall(f"[{_ALPHANUMERIC}][{re.escape(patterns.SYMBOLS)}]", tokens))
    return CutRule(_ALPHANUMERIC, " \n", pairs, (_ALPHANUMERIC,), patterns.SYMBOLS, with_symbols)


def _steps(step: JsonObject | None, list_key: str) -> list[JsonObject]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for part in step[list_key] for inner in _steps(part, list_key)]
    step = _DEFAULTS.get(step["type"], {}) | {
        k: v for k, v in step.items() if k not in _WITHOUT_EFFECT_ON_IDS
    }
    if step["type"] == "Metaspace" and not step.pop("add_prefix_space", True):
        step["prepend_scheme"] = "never"
    return [step]


def _sequence(steps: list[JsonObject], list_key: str) -> JsonObject | None:
    return {"type": "Sequence", list_key: steps} if len(steps) > 1 else next(iter(steps), None)
