"""The one renderer: routing, counting, the command line and the workers all get their ids here."""

import time
from array import array
from collections.abc import Sequence

import msgspec
import xxhash
from msgspec.structs import replace

from warmroute.errors import RequestError
from warmroute.pacing import pace
from warmroute.prompt import canaries, worker_fields
from warmroute.prompt.control import ControlStrings
from warmroute.prompt.encoding.encoder import Segment
from warmroute.prompt.encoding.ids import Encoded, IdWriter
from warmroute.prompt.encoding.long_words import PART_CHARS
from warmroute.prompt.encoding.token_limit import TokenLimit
from warmroute.prompt.escaping import escape_control_strings
from warmroute.prompt.incremental.memo import Memo
from warmroute.prompt.incremental.state import RememberedConversation, RenderState, normalize_new, same_tools
from warmroute.prompt.incremental.text import TextSlot
from warmroute.prompt.message_offsets import MessageOffsets
from warmroute.prompt.messages import places
from warmroute.prompt.messages.calls import standard_tool
from warmroute.prompt.messages.chat import Chat
from warmroute.prompt.messages.content import (
    accepted_media,
    media_as_digests,
    simplest,
    texts_of,
    without_billing_header,
)
from warmroute.prompt.messages.normalize import normalize
from warmroute.prompt.model.checkpoint import Checkpoint, load_checkpoint
from warmroute.prompt.renderers import kimi_k3
from warmroute.prompt.renderers.base import EncodeOptions, Format
from warmroute.prompt.renderers.templated import TemplatedFormat
from warmroute.prompt.selection import Selection
from warmroute.prompt.template_checks import find_misfits
from warmroute.repairs import named
from warmroute.request import Conversation, JsonObject, PlainPrompts, Prompt, PromptMode
from warmroute.settings import RenderSettings

_TAIL_TOKENS = 8
_MAX_SOUGHT_MESSAGES = 600  # about 20 ms of work, to explain a cache miss


def load_renderer(settings: RenderSettings) -> "Renderer":
    return Renderer(settings, load_checkpoint(settings))


class Renderer:
    """Thread-safe. No method changes its arguments."""

    def __init__(self, settings: RenderSettings, checkpoint: Checkpoint) -> None:
        self.settings = settings
        self.checkpoint = checkpoint
        self.stop_ids = checkpoint.stop_ids
        self._selection = selection = Selection(settings, checkpoint)
        self.encoder = selection.encoder
        self.server_template = selection.server_template  # the text that --chat-template stands for
        self.can_chat = selection.plain is not None
        # A model's own Python runs under a lock, so such a request must not be rendered on the event loop.
        self.runs_model_code = checkpoint.vocabulary.engine == "remote-code" or selection.has_own_code
        self._media = accepted_media(checkpoint)
        added = checkpoint.vocabulary.added_tokens
        self._control_ids = frozenset(added[text].id for text in selection.controls.strings)
        # The worker's tokenizer would turn these strings into ids that the model has no embedding for.
        self._past_vocabulary = ControlStrings(
            checkpoint.vocabulary.dropped_tokens
            | (kimi_k3.OTHER_CONTROL_STRINGS if checkpoint.model_type in kimi_k3.MODEL_TYPES else frozenset())
        )
        self.render_version = self._version()

    @property
    def engines(self) -> dict[str, str]:
        selection = self._selection
        chat = selection.plain.name if selection.plain else "none"
        return {
            "template": selection.templates[0].engine if selection.templates else chat,
            "tokenizer": self.encoder.engine,
        }

    @property
    def fallback_count(self) -> int:
        """How often a fast tokenizer or template engine was given up for differing from the reference."""
        return self.encoder.fallback_count + sum(
            template.fallback_count for template in self._selection.templates
        )

    def why_no_chat(self) -> str:
        return self._selection.why_no_chat()

    def misfits(self) -> list[str]:
        """Signs that the template and the model's other files do not belong together."""
        format_, given_names = (
            self._selection.with_tools,
            frozenset(self.settings.default_chat_template_kwargs),
        )
        return (
            list(find_misfits(format_, self.checkpoint, given_names))
            if type(format_) is TemplatedFormat
            else []
        )

    def gaps(self) -> list[str]:
        """The kinds of conversation that the template cannot show in full, however we reshape them."""
        return list(self._selection.gaps)

    def render(
        self, conversation: Conversation, context_tokens: int | None = None, *, writes_json: bool = True
    ) -> Prompt:
        """Raises RequestError. A prompt far past `context_tokens` is refused without being finished."""
        format_ = self._selection.choose(conversation)
        options = EncodeOptions(_limit_for(conversation, context_tokens), writes_json, Memo())
        if not isinstance(conversation, RememberedConversation) or conversation.chat_template is not None:
            self._check_texts(conversation.messages, options.limit)
            return self._prompt(conversation, self._normalize(conversation, format_), format_, options)
        if (report := conversation.report) is None:
            return self._render_new(conversation, format_, options)
        # A spot check of the conversation cache: render from scratch too, and use that result.
        plain = conversation.plain()
        expected = self.render(plain, context_tokens)
        new = self._render_new(conversation, format_, options)
        is_same = replace(new, ids_json=new.ids_json or expected.ids_json) == expected
        # A template that reads the clock can differ from itself, which is no fault of the cache.
        report(is_same or self.render(plain, context_tokens) != expected)
        return expected

    def _render_new(
        self, conversation: RememberedConversation, format_: Format, options: EncodeOptions
    ) -> Prompt:
        """Renders with the state that the conversation's previous turn left, and leaves the new state."""
        started_s = time.thread_time()
        last = conversation.memory if conversation.memory and conversation.memory.format_ is format_ else None
        self._check_texts(conversation.messages[len(last.history.given) if last else 0 :], options.limit)
        traits, kept = self._selection.as_configured(format_.traits), last.history if last else None
        chat, kept = normalize_new(conversation, kept, traits, self._media, strict=self.settings.strict)
        tools = same_tools(chat.tools, last.tools if last else None)
        chat.tools = tools.tools
        slot, memo = TextSlot(last.text if last else None), Memo(last.results if last else None)
        prompt = self._prompt(conversation, chat, format_, options._replace(slot=slot, memo=memo))
        render_s = time.thread_time() - started_s if last else 0.0
        conversation.keep(RenderState(format_, kept, tools, slot.text, memo.results, render_s))
        return prompt

    def _check_texts(self, messages: list[JsonObject], limit: TokenLimit | None) -> None:
        """Refuses far too much text early, before a template makes copies of it.

        Assistant messages are not counted, since a template may drop their reasoning.
        """
        if limit is None:
            return
        texts = [text for each in messages if each.get("role") != "assistant" for text in texts_of(each)]
        if not limit.needs_rough_count(sum(map(len, texts))):
            return
        protected, token_count = self._selection.protected, 0
        for text in map(without_billing_header, texts):
            for start in range(0, len(text), PART_CHARS):
                piece = text[start : start + PART_CHARS]
                token_count += self.encoder.count_roughly(
                    piece, protected.literal_offsets(piece) if protected else ()
                )
                limit.check(token_count)

    def _prompt(
        self, conversation: Conversation, chat: Chat, format_: Format, options: EncodeOptions
    ) -> Prompt:
        defaults = self.settings.default_chat_template_kwargs
        has_ids = format_.is_exact and not chat.has_media and not conversation.echo
        if not format_.is_exact:  # only the worker can tell whether the real prompt fits
            options = options._replace(limit=None)
        if has_ids:
            whole = format_.encode(chat, options)
            fields = worker_fields.fields_with_ids(chat, defaults, conversation.deferred_tools)
            if chat.continue_final_message and isinstance(format_, TemplatedFormat):
                fields = worker_fields.with_thinking_ended(fields, chat.messages[-1])
        else:
            if late_tools := conversation.deferred_tools:  # the worker parses calls only of listed tools
                chat = replace(chat, tools=[*(chat.tools or ()), *map(standard_tool, late_tools)])
            chat, whole = self._prepare_for_worker(chat, format_, options)
            fields = worker_fields.fields_to_render(chat, defaults, conversation)
        fields = worker_fields.with_allowed_tools(fields, conversation.allowed_tools)
        if self._selection.family == "mistral":
            fields = worker_fields.without_template_arguments(fields)
        kept = self._truncated(whole, conversation, "left")
        was_cut_short = conversation.truncation_side == "right" and len(kept.ids) < len(whole.ids)
        keeps_ending = not was_cut_short and kept.ids[-1:] == whole.ids[-1:]
        unshown = [name for name in sorted(format_.unshown) if getattr(conversation, name)]
        unshown += [
            f"messages.{field}"
            for field in format_.unshown_of_calls
            if any(each.get("tool_calls") and each[field] for each in chat.messages)
        ]
        return Prompt(
            mode=PromptMode.IDS if has_ids else PromptMode.WORKER,
            ids=kept.ids,
            ids_json=kept.ids_json if has_ids else b"",
            unbilled_tokens=format_.unbilled_tokens(chat) if keeps_ending else 0,
            worker_fields=fields,
            repairs=chat.repairs + [named("skipped_field", name) for name in unshown],
        )

    def render_plain(
        self, prompts: PlainPrompts, context_tokens: int | None = None, *, writes_json: bool = True
    ) -> list[Prompt]:
        """Renders prompts with no template, so control strings in them are tokens. Raises RequestError."""
        as_given = replace(prompts, add_special_tokens=False)
        rendered, limit = [], _limit_for(prompts, context_tokens)
        for prompt in prompts.prompts:
            pace()
            if isinstance(prompt, str):
                whole = self.encoder.encode(prompt, (), limit, writes_json=writes_json)
                kept = self._truncated(whole, prompts, prompts.default_side)
            else:
                self._check_ids(prompt)
                kept = self._truncated(Encoded.of(prompt), as_given, prompts.default_side)
            mode = PromptMode.WORKER if prompts.has_media else PromptMode.IDS
            rendered.append(Prompt(mode=mode, ids=kept.ids, ids_json=kept.ids_json))
        return rendered

    def resume(
        self, conversation: Conversation | None, prompt: Prompt, reasoning: str, content: str
    ) -> Prompt | None:
        """Appends what a client has received to `prompt`, so that another worker can continue the reply.

        Returns None unless the new ids are sure to decode to the same text.
        """
        if prompt.mode is not PromptMode.IDS or self._selection.family == "harmony":
            return None
        if not (reasoning or content):
            return prompt
        if any(map(self._selection.controls.pattern.search, (reasoning, content))):
            return None
        segments: Sequence[Segment] | None = None if reasoning else [content]
        if conversation is not None:
            format_ = self._selection.choose(conversation)
            segments = format_.reply_segments(self._normalize(conversation, format_), reasoning, content)
        ids = self._continuation(list(prompt.ids[-_TAIL_TOKENS:]), segments) if segments else None
        if not ids:
            return None
        added = Encoded.of(ids)
        return replace(
            prompt,
            ids=prompt.ids + added.ids,
            ids_json=prompt.serialized_ids()[:-1] + b"," + added.ids_json[1:],
        )

    def message_starts(
        self, conversation: Conversation, prompt: Prompt, most_sought: int | None = _MAX_SOUGHT_MESSAGES
    ) -> list[int]:
        """The token at which each of the client's messages starts, to within its header."""
        return MessageOffsets(prompt.ids, self._control_ids, self.encoder).message_starts(
            conversation.messages, most_sought
        )

    def canaries(self) -> list[Conversation]:
        """Conversations that stock vLLM must render exactly as we do, whatever the date on its clock."""
        plain = self._selection.plain
        if plain is None or (self._selection.family and self.settings.chat_template):
            return []
        pinned = plain.pinned_arguments() | self.settings.default_chat_template_kwargs
        return list(filter(None, map(self._as_canary, canaries.candidates(pinned))))

    def _as_canary(self, conversation: Conversation) -> Conversation | None:
        """Normalizes the conversation in advance, as the worker would not. None if it is no fair test."""
        format_ = self._selection.choose(conversation)
        # vLLM always parses arguments, and a template that needs them as text then fails.
        if not format_.is_exact or (conversation.tools and format_.traits.arguments == "string"):
            return None
        try:
            chat = self._normalize(conversation, format_)
        except RequestError:
            return None
        messages = [worker_fields.wire_message(message) for message in chat.messages]
        return replace(conversation, messages=messages) if format_.suits_canary(chat) else None

    def _normalize(self, conversation: Conversation, format_: Format) -> Chat:
        traits = self._selection.as_configured(format_.traits)
        return normalize(conversation, traits, self._media, strict=self.settings.strict)

    def _prepare_for_worker(
        self, chat: Chat, format_: Format, options: EncodeOptions
    ) -> tuple[Chat, Encoded]:
        """For worker mode: pins the date, and escapes what the worker would take for control tokens.

        Also returns the chat's ids, since the render that looks for control strings has made them.
        """
        defaults = self.settings.default_chat_template_kwargs
        pinned = {name: value for name, value in format_.pinned_arguments().items() if name not in defaults}
        chat = replace(chat, arguments=pinned | chat.arguments)
        if self._past_vocabulary.strings:
            chat = escape_control_strings(chat, self._past_vocabulary, options.memo)
        encoded = None

        def leaks(tried: Chat) -> bool:
            nonlocal encoded
            encoded = format_.encode(_without_media(tried, format_, options.memo), options)
            return encoded.has_literals

        if protected := self._selection.protected:
            chat = escape_control_strings(
                chat, protected, options.memo, leaks if format_.finds_literals else None
            )
        return chat, encoded or format_.encode(_without_media(chat, format_, options.memo), options)

    def _truncated(self, whole: Encoded, asked: Conversation | PlainPrompts, default_side: str) -> Encoded:
        """Adds BOS and EOS if asked, and truncates. As in vLLM, they are cut too only if a side is named."""
        vocabulary, limit = self.checkpoint.vocabulary, asked.truncate_prompt_tokens
        before, after = (
            (vocabulary.prefix_ids, vocabulary.suffix_ids) if asked.add_special_tokens else ((), ())
        )
        if limit == -1:  # all that fits, with room for one token of reply
            limit = self.checkpoint.context_tokens and self.checkpoint.context_tokens - 1
        if before or after:
            if limit is not None and not asked.truncation_side:
                whole = _cut(whole, max(limit - len(before) - len(after), 0), default_side)
            whole = _encoded(array("I", before) + whole.ids + array("I", after))
        if limit is not None:
            whole = _cut(whole, limit, asked.truncation_side or default_side)
        if not whole.ids:
            raise RequestError("The prompt is empty.")
        return whole

    def _check_ids(self, ids: Sequence[int]) -> None:
        size = self.checkpoint.vocabulary.size
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < size:
                raise RequestError(
                    f"Token id {extreme} is out of vocabulary (0 to {size - 1}).", param="prompt"
                )

    def _continuation(self, prompt_tail: list[int], segments: Sequence[Segment]) -> list[int] | None:
        """Encodes the segments. None unless, after `prompt_tail`, their ids decode to exactly their text."""
        vocabulary = self.checkpoint.vocabulary
        ids: list[int] = []
        text = ""
        for segment in segments:
            ids += self.encoder.encode_continuation(segment) if isinstance(segment, str) else [segment]
            text += segment if isinstance(segment, str) else vocabulary.token_text(segment)
        # U+FFFD may stand for half a character, which no text can continue.
        is_same = (
            "\ufffd" not in text
            and vocabulary.decode(prompt_tail + ids) == vocabulary.decode(prompt_tail) + text
        )
        return ids if is_same else None

    def _version(self) -> str:
        """The formats' revision, and a hash of the files and settings that decide the ids."""
        selection, settings, checkpoint = self._selection, self.settings, self.checkpoint
        formats = [format_ for format_ in (selection.plain, selection.with_tools) if format_]
        sources = "".join(template.source for template in selection.templates)
        decisive: JsonObject = {
            "formats": [(format_.name, format_.fingerprint) for format_ in formats],
            "vocabulary": checkpoint.vocabulary.fingerprint,
            "special_tokens": sorted(
                item for item in checkpoint.special_tokens.items() if item[0] in sources
            ),
            "default_arguments": sorted(settings.default_chat_template_kwargs.items()),
            "control_strings": selection.protected and sorted(selection.protected.strings),
            "system_messages": settings.system_messages,
            "stop_ids": sorted(self.stop_ids),
        }
        digest = xxhash.xxh3_64_hexdigest(msgspec.json.encode(decisive))
        return f"{max((format_.revision for format_ in formats), default=1)}-{digest}"


def _cut(whole: Encoded, limit: int, side: str) -> Encoded:
    if len(whole.ids) <= limit:
        return whole
    start = 0 if side == "right" else len(whole.ids) - limit
    return _encoded(whole.ids[start : start + limit])


def _encoded(ids: "array[int]") -> Encoded:
    writer = IdWriter()
    writer.add_ids(ids)
    return writer.finish()


def _limit_for(asked: Conversation | PlainPrompts, context_tokens: int | None) -> TokenLimit | None:
    is_truncated = asked.truncate_prompt_tokens is not None
    return TokenLimit(context_tokens) if context_tokens and not is_truncated else None


def _without_media(chat: Chat, format_: Format, memo: Memo) -> Chat:
    """Replaces media by text that identifies it, so that ids can be made for routing."""
    if not chat.has_media:
        return chat

    def with_digests(message: JsonObject) -> JsonObject:
        join = format_.traits.content == "string" or message["role"] == "tool"
        return message | {"content": simplest(media_as_digests(message["content"]), join=join)}

    messages = [
        message if isinstance(message["content"], str) else memo.get("digests", message, with_digests)
        for message in chat.messages
    ]
    return replace(chat, messages=places.with_joined_texts(messages, format_.traits))
