"""Where a prompt can be cut so that its two sides, encoded apart, give the ids of the whole."""

import re
from collections.abc import Collection, Iterator, Mapping

from warmroute.prompt.encoding.splitter import any_of, search_paced
from warmroute.prompt.model.vocabulary import AddedToken, CutRule, Vocabulary


def safe_cuts(vocabulary: Vocabulary) -> re.Pattern[str]:
    """A pattern that matches at each safe cut. The caller must skip matches at literal control strings."""
    if vocabulary.cut_rule is None:
        return _before_added_tokens(vocabulary.added_tokens)
    return _within_text(vocabulary.cut_rule, vocabulary.added_tokens)


def cut_pure_text(text: str, rule: CutRule | None, least_chars: int) -> Iterator[str]:
    """Cuts pure text into pieces of at least `least_chars`. It has more safe cuts than a whole prompt has."""
    start = 0
    if rule and rule.pure_after:
        not_in_number = "(?<![0-9][0-9])" if rule.groups_digits else ""
        pattern = re.compile(f"[{re.escape(rule.pure_after)}](?<=[{rule.before}].){not_in_number}", re.DOTALL)
        at = least_chars
        while found := search_paced(pattern, text, at):
            at = found.end()
            if text[at - 2 : at] not in rule.pure_except_pairs:
                yield text[start : found.start()]
                start, at = found.start(), found.start() + least_chars
    yield text[start:]


def _within_text(rule: CutRule, added_texts: Collection[str]) -> re.Pattern[str]:
    # Leading with the rarer class lets the regular expression engine skip ahead.
    after = f"[{re.escape(rule.after)}]"
    pair = re.compile(f"[{rule.before}]{after}")
    # A cut may neither break an added token nor follow one, whose flags act on the text after it.
    excluded = rule.except_pairs.union(
        found for text in added_texts for follower in rule.after for found in pair.findall(text + follower)
    )
    return re.compile(
        f"{after}(?<={pair.pattern})" + "".join(f"(?<!{re.escape(p)})" for p in sorted(excluded))
    )


def _before_added_tokens(tokens: Mapping[str, AddedToken]) -> re.Pattern[str]:
    """Matches added tokens, before which any tokenizer can be cut.

    Leaves out a token that another one could overlap from the left, and one whose first character also starts
    a token that strips the white space before it.
    """
    doubtful = {character for text in tokens for character in text[1:]}
    doubtful.update(text[:1] for text, token in tokens.items() if token.lstrip or text[:1].isspace())
    return any_of(text for text in tokens if text[:1] not in doubtful)
