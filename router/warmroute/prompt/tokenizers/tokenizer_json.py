"""A vocabulary in the format of the `tokenizers` library, which is also the reference for it."""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from tokenizers import Tokenizer

from warmroute.errors import SetupError
from warmroute.prompt.model.files import first_line
from warmroute.prompt.model.vocabulary import (
    AddedToken,
    TextEngine,
    Vocabulary,
    check_embedding_rows,
    describe_added_tokens,
    digest,
)
from warmroute.prompt.tokenizers import fastokens_engine
from warmroute.prompt.tokenizers.pipeline import NFC, Pipeline
from warmroute.request import JsonObject


def load_definition(
    definition: JsonObject,
    source: str,
    *,
    declared_tokens: Mapping[str, AddedToken],
    special_texts: Iterable[str] = (),
    embedding_rows: int | None = None,
) -> Vocabulary:
    """Build the vocabulary, with the added and special tokens that its configuration declares besides."""
    try:
        ordinary_ids = _ordinary_ids(definition["model"])
        added = _added_tokens(definition, declared_tokens)
        for text in special_texts:
            if text not in added and text in ordinary_ids:
                added[text] = AddedToken(ordinary_ids[text], special=True)
        check_embedding_rows(ordinary_ids.values(), embedding_rows, source)
        return _TokenizersVocabulary(definition, added, embedding_rows, ordinary_ids, source)
    except SetupError:
        raise
    except Exception as error:  # `tokenizers` raises a bare Exception for all that it refuses
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise SetupError(f"{source} is not a usable tokenizer: {cause}") from error


class _TokenizersVocabulary(Vocabulary):
    engine = "tokenizers"

    def __init__(
        self,
        definition: JsonObject,
        added: dict[str, AddedToken],
        embedding_rows: int | None,
        ordinary_ids: Mapping[str, int],
        source: str,
    ) -> None:
        super().__init__(added, embedding_rows)
        added, model = self.added_tokens, definition["model"]
        if "merges" in model:
            model = model | {"dropout": None}  # BPE dropout, a training aid, would make the ids random
        self._reference = _build_reference(definition | {"model": model}, added, source)
        self._pipeline = Pipeline.of(definition)
        self._bare_pipeline, self.leading_marker = self._pipeline.without_leading_marker()
        self._bare = self._with_pipeline(self._bare_pipeline)
        self._hides_tokens = bool(self._pipeline.normalizers) and any(t.normalized for t in added.values())
        self._needs_context = self._bare_pipeline.marks_only_the_start() or any(
            token.single_word for token in added.values()
        )
        self.size = 1 + max([*ordinary_ids.values(), *(token.id for token in added.values())])
        self.unknown_id = ordinary_ids.get(model.get("unk_token"), model.get("unk_id"))
        self.cut_rule = self._bare_pipeline.cut_rule(model)
        self.prefix_ids, self.suffix_ids = self._added_around_text()
        self.fingerprint = digest(
            msgspec.to_builtins(self._pipeline),
            _describe_model(model),
            describe_added_tokens(added),
            [self.prefix_ids, self.suffix_ids],
        )

    def encode(self, text: str) -> list[int]:
        return _encode(self._reference, text)

    def encode_text(self, text: str) -> list[int]:
        return _encode(self._bare, text)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self._reference.decode(list(ids), skip_special_tokens)
        return text

    def token_text(self, token_id: int) -> str:
        return self._reference.id_to_token(token_id) or ""

    def token_id(self, token_text: str) -> int | None:
        token_id: int | None = self._reference.token_to_id(token_text)
        return token_id

    def load_fast_engine(self) -> TextEngine | None:
        # The shapes with a cut rule are the ones that are understood well enough to hand over.
        return fastokens_engine.from_tokenizer(self._bare, self._bare_pipeline) if self.cut_rule else None

    def encodes_piecewise(self, text: str) -> bool:
        if self._needs_context:
            return False
        return not self._hides_tokens or (
            self._pipeline.normalizers == [NFC] and unicodedata.is_normalized("NFC", text)
        )

    def _with_pipeline(self, pipeline: Pipeline) -> Tokenizer:
        """A tokenizer without added tokens that shares the reference's model, and so its memory."""
        empty_model = {"type": "BPE", "vocab": {}, "merges": []}
        tokenizer = Tokenizer.from_str(json.dumps({**pipeline.definition(), "model": empty_model}))
        tokenizer.model = self._reference.model
        return tokenizer

    def _added_around_text(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that `add_special_tokens` puts before a text, and after it."""
        encoding = self._reference.encode("a", add_special_tokens=True)
        own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        start, end = (own[0], own[-1] + 1) if own else (len(encoding.ids), len(encoding.ids))
        return tuple(encoding.ids[:start]), tuple(encoding.ids[end:])


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL and skips the offsets.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _ordinary_ids(model: JsonObject) -> dict[str, int]:
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _score) in enumerate(vocab)}


def _added_tokens(definition: JsonObject, declared: Mapping[str, AddedToken]) -> dict[str, AddedToken]:
    """As in transformers, a token in tokenizer_config.json takes precedence over one in tokenizer.json."""
    listed = definition.get("added_tokens") or ()
    return {entry["content"]: msgspec.convert(entry, AddedToken) for entry in listed} | dict(declared)


def _build_reference(definition: JsonObject, added: Mapping[str, AddedToken], source: str) -> Tokenizer:
    in_order = sorted(added.items(), key=lambda item: item[1].id)
    entries = [{"content": text, **msgspec.structs.asdict(token)} for text, token in in_order]
    whole = definition | {"added_tokens": entries, "truncation": None, "padding": None}
    tokenizer = Tokenizer.from_buffer(msgspec.json.encode(whole))
    # The library numbers added tokens by itself, and would quietly shift those that follow a gap.
    for text, token in in_order:
        if tokenizer.token_to_id(text) != token.id:
            raise SetupError(
                f"{source} would give {text!r} the id {tokenizer.token_to_id(text)}, but it is declared as "
                f"{token.id}: the tokenizer's files do not belong together"
            )
    return tokenizer


def _describe_model(model: JsonObject) -> JsonObject:
    described = {key: value for key, value in model.items() if value and key != "type"}
    if "merges" in described:
        # Older files spell a merge as one string. Joining all of them also makes the digest quick.
        described["merges"] = "\0".join(m if isinstance(m, str) else " ".join(m) for m in model["merges"])
    if isinstance(vocab := model["vocab"], dict):
        described["vocab"] = ["\0".join(sorted(vocab, key=vocab.__getitem__)), sorted(vocab.values())]
    return described
