"""Tells reasoning that a client left in an assistant's text from a mere mention of a tag such as </think>.

Many templates drop all text before the last </think>, which would lose part of a reply that mentions the tag.
So we put a separator into each mention before rendering, and remove it from the output.
"""

import re
import secrets

from warmroute.prompt.messages.content import Content
from warmroute.request import JsonObject

SEPARATOR = f"^{secrets.randbelow(10**18):018d}^"  # survives tojson, upper and trim, as a mark does

# Each pair of tags, by how a template's source shows that it looks for them in a reply.
_TAGS = {
    re.compile(r"""['"]</think>['"]\s+(not\s+)?in\s"""): ("<think>", "</think>"),
    re.compile(r"""['"]</mm:think>['"]"""): ("<mm:think>", "</mm:think>"),
    re.compile(r"""split\(['"]<channel\|>['"]"""): ("<|channel>", "<channel|>"),
}


class InlineThoughts:
    """A thought is at the start of a reply, and begins with the opening tag unless the prompt wrote that."""

    def __init__(self, opening: str, closing: str, prompt_opens_thought: bool) -> None:
        self.tags = opening, closing
        self._prompt_opens_thought = prompt_opens_thought
        tag = re.escape(closing)
        # Inside a thought, a mention follows a space or a bracket, or stands in quotes.
        self._unquoted_end = re.compile(rf"""(?<![ \t`(])(?!(?<="){tag}"|(?<='){tag}'){tag}""")
        # With no opening tag, only one between a sentence and the answer is taken for a thought's end.
        self._bare_end = re.compile(rf"(?:(?<=[\w.!?。`)$]) *\n+|(?<=[.!?。]))({tag})(?=[\s\w]|\Z)")

    @classmethod
    def of_template(cls, source: str) -> "InlineThoughts | None":
        """None if the template does not look for reasoning in an assistant's text."""
        for sign, (opening, closing) in _TAGS.items():
            if sign.search(source):
                header = source.rpartition("add_generation_prompt")[2]
                opens = re.search(rf"""{re.escape(opening)}(\\n|\n)*['"]""", header)
                return cls(opening, closing, bool(opens))
        return None

    def tagged(self, messages: list[JsonObject]) -> list[int]:
        """The indexes of the assistant messages whose text contains a tag."""
        opening, closing = self.tags
        return [
            at
            for at, message in enumerate(messages)
            if message["role"] == "assistant"
            and (
                closing in content or opening in content
                if type(content := message.get("content")) is str
                else any(tag in part.get("text", "") for part in content or () for tag in self.tags)
            )
        ]

    def with_mentions_hidden(self, message: JsonObject) -> Content:
        """The content with the separator in every tag, except those around a thought."""
        content: Content = message["content"]
        may_be_bare = self._prompt_opens_thought and not message.get("reasoning")
        if isinstance(content, str):
            return self._hidden_after_thought(content, may_be_bare)
        parts = list(content)
        for at, part in enumerate(parts):
            if text := part.get("text"):
                hidden = self._hidden(text) if at else self._hidden_after_thought(text, may_be_bare)
                parts[at] = part | {"text": hidden}
        return parts

    def span(self, text: str, may_be_bare: bool) -> tuple[int, int]:
        """A thought's offsets: 0 for the start if no tag opens one, and -1 for the end if none closes it."""
        opening, closing = self.tags
        if not text.lstrip().startswith(opening):
            return 0, self._bare_thought_end(text) if may_be_bare else -1
        start = text.index(opening) + len(opening)
        found = self._unquoted_end.search(text, start)
        return start, found.start() if found else text.find(closing)

    def _hidden_after_thought(self, text: str, may_be_bare: bool) -> str:
        closing = self.tags[1]
        start, end = self.span(text, may_be_bare)
        if end < 0:
            return text[:start] + self._hidden(text[start:])
        answer = text[end + len(closing) :]
        return text[:start] + self._hidden(text[start:end]) + closing + self._hidden(answer)

    def _bare_thought_end(self, text: str) -> int:
        """-1 if in doubt, since a thought that stays costs only tokens."""
        if not (found := self._bare_end.search(text)):
            return -1
        before = text[: found.start(1)]
        is_in_code = before.count("`") % 2 or before.count("~~~") % 2
        return -1 if is_in_code or self.tags[0] in before else len(before)

    def _hidden(self, text: str) -> str:
        for tag in self.tags:
            text = text.replace(tag, f"<{SEPARATOR}{tag[1:]}")
        return text
