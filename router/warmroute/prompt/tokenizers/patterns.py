"""The split patterns of byte-level tokenizers, and where text can be cut under them."""

import re
from collections.abc import Sequence

from warmroute.prompt.model.vocabulary import CutRule

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(*, ending: str = "", restriction: str = "") -> str:
    upper, lower = f"[{_UPPER}{restriction}]", f"[{_LOWER}{restriction}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


DIGIT = r"\p{N}"
NUMBER = r"\p{N}+"
THREE_DIGITS = r"\p{N}{1,3}"

GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?{NUMBER}|{_SYMBOLS}|\s+(?!\S)|\s+"
QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{DIGIT}|{_SYMBOLS}[\r\n]*|{_SPACES}"
QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{THREE_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}"
O200K = rf"{_cased_words(ending=_CONTRACTION + '?')}|{THREE_DIGITS}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
TEKKEN = rf"{_cased_words()}|{DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
KIMI = "|".join(
    (
        r"[\p{Han}]+",
        _cased_words(ending=_CONTRACTION + "?", restriction=r"&&[^\p{Han}]"),
        rf"{THREE_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    )
)

DEEPSEEK3_IDEOGRAPHS = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
DEEPSEEK3_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
FALCON_SYMBOLS = r"[\p{P}\$\+<=>\^~\|`]+"
FALCON_DIGITS = "[0-9][0-9][0-9]"

# It is safe to cut after a letter or digit, and before a space or one of these punctuation marks. No pattern
# above matches across such a pair, since only an apostrophe can follow a letter within a match. No pattern
# looks behind, and the only lookahead follows white space, so each side matches alone as it does in the
# whole. BPE merges stay within a match, and NFC composes none of these marks.
_WORD_ENDS = "0-9A-Za-zа-яぁ-ん\u4e00-\u9fa5가-힣"
_MARKS = ' \n,."/，。'
SYMBOLS = '!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~'  # those of ASCII, but for the apostrophe
# Without the slash, which some patterns also take after a word's line ends.
_SYMBOL_CLASS = re.escape(SYMBOLS.replace("/", ""))
# For each pattern that splits words: the classes of characters in whose runs a match could start anywhere and
# still end at the same place. See CutRule.word_classes.
_WORD_PATTERNS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((GPT2, QWEN2, QWEN35, LLAMA3), ("A-Za-z", _SYMBOL_CLASS)),
    **dict.fromkeys((O200K, TEKKEN, KIMI), ("a-z", _SYMBOL_CLASS)),
    DEEPSEEK3_WORDS: (_SYMBOL_CLASS,),
}
_OTHER_PATTERNS = {DIGIT, NUMBER, THREE_DIGITS, DEEPSEEK3_IDEOGRAPHS, FALCON_SYMBOLS, FALCON_DIGITS}


def cut_rule_for(patterns: Sequence[str]) -> CutRule | None:
    """The safe cuts for text that these patterns split in turn. None unless we know each pattern exactly."""
    escaped = {pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns}
    others = escaped - _OTHER_PATTERNS
    if len(others) != 1 or (word_classes := _WORD_PATTERNS.get(others.pop())) is None:
        return None
    word_classes = () if FALCON_SYMBOLS in escaped else word_classes
    return CutRule(
        _WORD_ENDS,
        _MARKS,
        word_classes=word_classes,
        pure_after=SYMBOLS + "\t\r｜▁0123456789",  # no word goes on from a letter to a digit
        groups_digits=escaped.isdisjoint((DIGIT, QWEN2, QWEN35, TEKKEN)),
    )
