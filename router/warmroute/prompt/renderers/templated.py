"""Models with a Jinja chat template."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from warmroute.errors import RequestError
from warmroute.prompt.encoding.encoder import PromptEncoder, Segment
from warmroute.prompt.encoding.ids import Encoded
from warmroute.prompt.encoding.splitter import any_of
from warmroute.prompt.incremental.text import render_after
from warmroute.prompt.jinja.template import ChatTemplate, Rendered
from warmroute.prompt.jinja.thinking import closing_of, open_thought
from warmroute.prompt.jinja.tracing import FlawKind, Trace
from warmroute.prompt.messages import places
from warmroute.prompt.messages.chat import Chat, TemplateTraits
from warmroute.prompt.messages.content import as_parts, simplest, text_part
from warmroute.prompt.messages.inline_thoughts import InlineThoughts
from warmroute.prompt.model.vocabulary import Vocabulary
from warmroute.prompt.renderers.base import EncodeOptions, Format
from warmroute.request import JsonObject

# Placeholders that are put into a message, to find its place in the template's output.
_CUT = "WARMROUTE_CONTINUES_HERE"
_REASONING, _CONTENT = "WARMROUTE_REASONING", "WARMROUTE_CONTENT"
_TWO_DATES = (datetime(2025, 1, 1, tzinfo=UTC), datetime(2026, 6, 15, 12, 30, 30, tzinfo=UTC))

Prepare = Callable[[JsonObject], JsonObject]


class TemplatedFormat(Format):
    """Renders a chat with its template, and encodes the text.

    `prepare` is the checkpoint's own code that runs before the template, if it has any. If fitting left any
    `known_flaws`, each request is traced, and refused if it would suffer from one.
    """

    name = "jinja"
    revision = 1  # Selection raises it for a template whose prompts have changed
    finds_literals = True

    def __init__(
        self,
        template: ChatTemplate,
        traits: TemplateTraits,
        vocabulary: Vocabulary,
        encoder: PromptEncoder,
        prepare: Prepare | None = None,
        known_flaws: frozenset[FlawKind] = frozenset(),
    ) -> None:
        self.template = template
        self.traits = traits
        # Jinja reads all line ends alike, and drops the last.
        self.fingerprint = re.sub("\r\n?", "\n", template.source).removesuffix("\n")
        self.unshown = frozenset() if prepare else frozenset({"tools", "documents"}) - template.variables
        self._vocabulary = vocabulary
        self._encoder = encoder
        self._prepare = prepare
        self._known_flaws = known_flaws

    def encode(self, chat: Chat, options: EncodeOptions) -> Encoded:
        if self._known_flaws:
            self._refuse_flawed(chat)
        if (slot := options.slot) and not chat.continue_final_message:
            slot.text = render_after(
                self.template,
                self._variables(chat),
                slot.text,
                self._encoder,
                options.limit,
                options.writes_json,
            )
            if slot.text:
                return slot.text.encoded
        return self._encoder.encode(*self._render(chat), options.limit, writes_json=options.writes_json)

    def text(self, chat: Chat) -> str:
        return self._render(chat).text

    def pinned_arguments(self) -> JsonObject:
        return {name: datetime.now(UTC).strftime(spec) for name, spec in self.template.date_formats.items()}

    def reply_segments(self, chat: Chat, reasoning: str, content: str) -> Sequence[Segment] | None:
        prompt = self.text(chat)
        if not reasoning:
            return None if open_thought(prompt) else [content]
        frame = self._reasoning_frame(chat, prompt) if chat.add_generation_prompt else None
        if frame is None:
            return None
        opening, closing = frame
        segments = [*self._markup(_before(opening, reasoning)), reasoning]
        if content:
            closing = _before(closing[::-1], reasoning[::-1])[::-1]
            segments += [*self._markup(_before(closing, content)), content]
        return _merged(segments)

    def suits_canary(self, chat: Chat) -> bool:
        """Not if the text depends on the date, or on how vLLM reshapes content and calls."""
        shapes = [chat, replace(chat, messages=[_with_arguments_first(message) for message in chat.messages])]
        if self.traits.content == "either":
            shapes.append(replace(chat, messages=[_with_parts(message) for message in chat.messages]))
        try:
            texts = {
                self.template.reference_text(self._variables(shape), now)
                for shape in shapes
                for now in _TWO_DATES
            }
        except RequestError:
            return False
        return len(texts) == 1

    def _render(self, chat: Chat) -> Rendered:
        rendered = render_chat(chat, lambda shaped: self.template.render(self._variables(shaped)))
        if chat.continue_final_message and self.traits.prefill_skips_thought:
            return self._continue_after_thought(chat, rendered)
        return rendered

    def _continue_after_thought(self, chat: Chat, continued: Rendered) -> Rendered:
        """Closes the open <think> before a prefill, or the worker would parse the reply as reasoning."""
        *earlier, last = chat.messages
        text = simplest(as_parts(last["content"]), join=True)
        if not (earlier and text and isinstance(text, str)) or last["role"] != "assistant":
            return continued
        fresh = replace(chat, messages=earlier, add_generation_prompt=True, continue_final_message=False)
        prompt, literal_at = self._render(fresh)
        if not (opened := open_thought(prompt)):
            return continued
        opening, closing, gap = opened[1], closing_of(opened[1]), opened[2]
        thought = last.get("reasoning", "")
        start, end = InlineThoughts(opening, closing, prompt_opens_thought=True).span(text, may_be_bare=True)
        if end >= 0 and not thought:
            thought, text = text[start:end].strip("\n"), text[end + len(closing) :].lstrip("\n")
        elif start:  # the client wants the reasoning itself continued
            return continued
        if continued.text.count(closing) > prompt.count(closing) + text.count(closing):
            return continued
        for content, markup in ((thought, gap + closing + 2 * gap), (text, "")):
            literal_at = [
                *literal_at,
                *(len(prompt) + at for at in self.template.literal(content).literal_at),
            ]
            prompt += content + markup
        return Rendered(prompt, literal_at)

    def _refuse_flawed(self, chat: Chat) -> None:
        trace = Trace(places.with_parts(chat.messages, self.traits))
        text = self.template.render(self._variables(replace(chat, messages=trace.messages))).text
        for flaw in trace.flaws(text):
            if flaw.kind in self._known_flaws or flaw.kind is FlawKind.LOST:
                raise RequestError(
                    f"The chat template {flaw.describe()} of this conversation, so the model would not "
                    "see it as it was sent.",
                    param="messages",
                )

    def _variables(self, chat: Chat) -> JsonObject:
        variables = template_variables(chat)
        variables["messages"] = places.with_parts(chat.messages, self.traits)
        return self._prepare(variables) if self._prepare else variables

    def _reasoning_frame(self, chat: Chat, prompt: str) -> tuple[str, str] | None:
        """What the template writes before a reply's reasoning, and between that and its text."""
        reply = {"role": "assistant", "content": _CONTENT}
        reply |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), _REASONING)
        try:
            text = self.text(replace(chat, messages=[*chat.messages, reply], add_generation_prompt=False))
        except RequestError:
            return None
        found = re.match(f"(.*?){_REASONING}(.+?){_CONTENT}", text[len(prompt) :], re.DOTALL)
        return (found[1], found[2]) if found and text.startswith(prompt) else None

    def _markup(self, markup: str) -> list[Segment]:
        """Splits text that the template wrote into the ids of added tokens and the text between them."""
        added = self._vocabulary.added_tokens
        tokens = {token for token in added if token.strip() and token in markup}
        pieces = re.split(f"({any_of(tokens).pattern})", markup)
        return [added[piece].id if piece in tokens else piece for piece in pieces]


def template_variables(chat: Chat) -> JsonObject:
    return {
        "documents": None,
        **chat.arguments,
        "messages": chat.messages,
        "tools": chat.tools,
        "add_generation_prompt": chat.add_generation_prompt,
    }


def render_chat(chat: Chat, render: Callable[[Chat], Rendered]) -> Rendered:
    """Renders the chat. If its last message is to be continued, cuts the text where that content ends."""
    if not chat.continue_final_message:
        return render(chat)
    *earlier, last = chat.messages
    content = last["content"]
    if isinstance(content, str):
        content = f"{content}{_CUT} "
    else:
        content = [*content[:-1], text_part(f"{content[-1]['text']}{_CUT} ")]
    text, literal_at = render(replace(chat, messages=[*earlier, last | {"content": content}]))
    kept, found, rest = text.rpartition(_CUT)
    if not found:
        raise RequestError(
            "The chat template does not show the final message, so it cannot be continued.",
            param="continue_final_message",
        )
    if not rest.startswith(" "):  # the template trims content
        kept = kept.rstrip()
    return Rendered(kept, literal_at[: bisect_left(literal_at, len(kept))])


def _with_parts(message: JsonObject) -> JsonObject:
    return message if message["role"] == "tool" else message | {"content": as_parts(message["content"])}


def _with_arguments_first(message: JsonObject) -> JsonObject:
    calls = [
        call | {"function": dict(sorted(call["function"].items()))} for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _before(markup: str, text: str) -> str:
    """Strips from the markup's end the white space that the worker's parser left at the text's start."""
    gap = markup[len(markup.rstrip()) :]
    while not text.startswith(gap):
        gap = gap[:-1]
    return markup[: len(markup) - len(gap)]


def _merged(segments: list[Segment]) -> list[Segment]:
    merged: list[Segment] = []
    for segment in segments:
        if merged and isinstance(segment, str) and isinstance(merged[-1], str):
            merged[-1] += segment
        else:
            merged.append(segment)
    return merged
