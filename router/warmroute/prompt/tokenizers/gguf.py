"""Reads a GGUF's tokenizer, templates and configuration, in the forms that a model folder has them."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from warmroute.errors import SetupError
from warmroute.prompt.model.vocabulary import AddedToken, Vocabulary
from warmroute.prompt.tokenizers.gguf_header import read_header
from warmroute.prompt.tokenizers.gguf_splits import BYTE_LEVEL_RULES
from warmroute.prompt.tokenizers.pipeline import BYTE_LEVEL, MARK_SPACES, PREPEND_MARK, SPACE_MARK, Pipeline
from warmroute.prompt.tokenizers.tokenizer_json import load_definition
from warmroute.request import JsonObject

_T = TypeVar("_T")

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_TOKEN_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATE_KEY = "tokenizer.chat_template"


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._header = read_header(path)

    def config(self) -> JsonObject:
        architecture = self._get("general.architecture", str, "")
        context_tokens = self._header.get(f"{architecture}.context_length")
        return {"model_type": architecture or None, "max_position_embeddings": context_tokens}

    def templates(self) -> dict[str, str]:
        keys = (key for key in self._header if key == _TEMPLATE_KEY or key.startswith(_TEMPLATE_KEY + "."))
        return {key[len(_TEMPLATE_KEY) + 1 :] or "default": self._get(key, str) for key in keys}

    def special_tokens(self) -> dict[str, str]:
        tokens = self._get("tokenizer.ggml.tokens", list)
        ids = {name: self._token_id(key) for name, key in _TOKEN_KEYS.items()}
        return {name: tokens[id_] for name, id_ in ids.items() if id_ is not None}

    def stop_values(self) -> dict[str, object]:
        """The ids that end a text, a turn or a message, by key and unchecked."""
        keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
        return {key: self._header.get(key) for key in keys}

    def vocabulary(self, embedding_rows: int | None) -> Vocabulary:
        tokens = self._get("tokenizer.ggml.tokens", list[str])
        types = self._get("tokenizer.ggml.token_type", list[int], [_NORMAL] * len(tokens))
        if len(types) != len(tokens):
            raise SetupError(f"{self.path} has {len(tokens)} tokens but {len(types)} token types")
        # If two tokens have the same text, encoding gives the first.
        vocab = {token: id_ for id_, token in reversed(list(enumerate(tokens)))}
        kind = self._get("tokenizer.ggml.model", str)
        if kind == "gpt2":
            definition, adds_bos = self._byte_level(vocab)
        elif kind in ("llama", "gemma4"):
            definition, adds_bos = self._sentence_piece(vocab, types, kind), True
        else:
            raise SetupError(f"{self.path} has tokenizer.ggml.model {kind!r}, which is not supported")
        definition["post_processor"] = self._post_processor(tokens, adds_bos)
        added = {
            token: AddedToken(vocab[token], type_ != _USER_DEFINED, rstrip=self._strips_after(token))
            for token, type_ in zip(tokens, types, strict=True)
            if token and type_ in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        }
        return load_definition(
            definition, str(self.path), declared_tokens=added, embedding_rows=embedding_rows
        )

    def _byte_level(self, vocab: dict[str, int]) -> tuple[JsonObject, bool]:
        name = self._get("tokenizer.ggml.pre", str)
        rules = BYTE_LEVEL_RULES.get(name)
        if rules is None:
            raise self._unknown_pre_tokenizer(name)
        model = {
            "type": "BPE",
            "vocab": vocab,
            "merges": self._merges(),
            "ignore_merges": rules.ignore_merges,
        }
        pipeline = Pipeline.byte_level(rules.splits, nfc=rules.nfc)
        return {**pipeline.definition(), "model": model, "decoder": BYTE_LEVEL}, rules.adds_bos

    def _sentence_piece(self, vocab: dict[str, int], types: list[int], kind: str) -> JsonObject:
        if (name := self._get("tokenizer.ggml.pre", str, "default")) not in ("default", kind):
            raise self._unknown_pre_tokenizer(name)
        has_marker = self._get("tokenizer.ggml.add_space_prefix", bool, kind == "llama")
        decoders: list[JsonObject] = [
            {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": int(has_marker), "stop": 0},
        ]
        model = {
            "type": "BPE",
            "vocab": vocab,
            "merges": self._merges_by_score(vocab, types) if kind == "llama" else self._merges(),
            "unk_token": next((token for token, id_ in vocab.items() if types[id_] == _UNKNOWN), None),
            "byte_fallback": True,
            "fuse_unk": True,
        }
        pipeline = Pipeline([PREPEND_MARK, MARK_SPACES] if has_marker else [MARK_SPACES], [])
        return {
            **pipeline.definition(),
            "model": model,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _unknown_pre_tokenizer(self, name: str) -> SetupError:
        return SetupError(
            f"{self.path} has tokenizer.ggml.pre {name!r}, a pre-tokenizer that is not known for its kind of "
            "vocabulary; name the original model with --tokenizer"
        )

    def _merges(self) -> list[list[str]]:
        return [merge.split(" ", 1) for merge in self._get("tokenizer.ggml.merges", list[str])]

    def _merges_by_score(self, vocab: dict[str, int], types: list[int]) -> list[list[str]]:
        """Derives BPE merges, since SentencePiece joins the neighbours that make the best-scored token."""
        scores = self._get("tokenizer.ggml.scores", list[float])
        if len(scores) != len(types):
            raise SetupError(f"{self.path} has {len(types)} tokens but {len(scores)} scores")
        ranked = sorted(
            (-scores[id_], id_, vocab[token[:cut]], token[:cut], token[cut:])
            for token, id_ in vocab.items()
            if types[id_] == _NORMAL
            for cut in range(1, len(token))
            if token[:cut] in vocab and token[cut:] in vocab
        )
        return [[left, right] for *_, left, right in ranked]

    def _strips_after(self, token: str) -> bool:
        """Phi-3's markers swallow the whitespace after them, which GGUF has no flag for."""
        is_phi3 = self._header.get("general.architecture") == "phi3"
        is_sentence_piece = self._header["tokenizer.ggml.model"] == "llama"
        return is_phi3 and is_sentence_piece and token not in ("<unk>", "<s>", "<|endoftext|>")

    def _post_processor(self, tokens: list[str], adds_bos: bool) -> JsonObject:
        ids = {
            name: id_
            for name, default in (("bos", adds_bos), ("eos", False))
            if self._get(f"tokenizer.ggml.add_{name}_token", bool, default)
            and (id_ := self._token_id(name)) is not None
        }
        layout = [
            {"Sequence" if part == "A" else "SpecialToken": {"id": part, "type_id": 0}}
            for part in ("bos", "A", "eos")
            if part == "A" or part in ids
        ]
        specials = {name: {"id": name, "ids": [id_], "tokens": [tokens[id_]]} for name, id_ in ids.items()}
        return {"type": "TemplateProcessing", "single": layout, "pair": layout, "special_tokens": specials}

    def _token_id(self, name: str) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        # Converters write "none" as -1, in a signed or an unsigned field.
        if self._header.get(key, -1) in (-1, 0xFFFFFFFF):
            return None
        id_ = self._get(key, int)
        if not 0 <= id_ < len(self._header["tokenizer.ggml.tokens"]):
            raise SetupError(f"{self.path}: {key} is {id_}, which is outside the vocabulary")
        return id_

    def _get(self, key: str, kind: type[_T], default: Any = None) -> _T:
        value = self._header.get(key, default)
        if value is None:
            raise SetupError(f"{self.path} has no {key}; name the original model with --tokenizer")
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise SetupError(f"{self.path}: {key}: {error}") from error
