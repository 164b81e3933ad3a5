"""The tokenizer of a model folder or hub repository: its vocabulary file and the configuration around it."""

from pathlib import Path

import msgspec

from warmroute.errors import SetupError
from warmroute.prompt.model.files import ModelFiles, read_json
from warmroute.prompt.model.vocabulary import AddedToken, UnknownFormatError, Vocabulary
from warmroute.prompt.tokenizers.ranks import load_rank_file, load_tekken
from warmroute.prompt.tokenizers.tokenizer_json import load_definition

_CONFIG = "tokenizer_config.json"
_VOCABULARY_NAMES = ("tokenizer.json", "tekken.json", "tiktoken.model", "qwen.tiktoken", "tokenizer.model")
_VOCABULARY_GLOBS = ("tekken*.json", "*.tiktoken")
_NAMED_TEMPLATES = "additional_chat_templates"


class _TokenText(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class TokenizerFolder:
    def __init__(self, files: ModelFiles, model_type: str | None) -> None:
        self._files = files
        self._model_type = model_type
        self._config = files.json(_CONFIG) or {}
        # transformers reads the older file only where the configuration does not list the added tokens.
        is_older = "added_tokens_decoder" not in self._config
        self._config |= (files.json("special_tokens_map.json") or {}) if is_older else {}

    def templates(self) -> dict[str, str]:
        """Template files take precedence over the configuration's templates, as in transformers."""
        names = {f"{_NAMED_TEMPLATES}/tool_use.jinja", *self._files.names(f"{_NAMED_TEMPLATES}/*.jinja")}
        found = {"default": self._files.template("chat_template.jinja")}
        found |= {Path(name).stem: self._files.template(name) for name in sorted(names)}
        if in_files := {name: text for name, text in found.items() if text is not None}:
            return in_files
        try:
            value = msgspec.convert(self._config.get("chat_template"), _TemplateField)
        except msgspec.ValidationError as error:
            raise SetupError(f"{self._where(_CONFIG)}: chat_template: {error}") from error
        if isinstance(value, list):
            return {entry.name: entry.template for entry in value}
        return {"default": value} if isinstance(value, str) and value else dict(value or {})

    def special_tokens(self) -> dict[str, str]:
        extra = self._config.get("extra_special_tokens")
        named = {key: value for key, value in self._config.items() if key.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        spellings = {key: _token_text(value) for key, value in named.items()}
        return {key: text for key, text in spellings.items() if text}

    def stop_values(self, vocabulary: Vocabulary) -> dict[str, object]:
        """The stop ids that the tokenizer's configuration gives, by key. The caller validates them."""
        value = self._config.get("eos_token") or list(vocabulary.ending_tokens)
        ids = []
        for entry in value if isinstance(value, list) else [value]:
            id_ = vocabulary.token_id(_token_text(entry) or "")
            if id_ is None:
                raise SetupError(f"{self._where(_CONFIG)}: eos_token {entry!r} is not in the vocabulary")
            ids.append(id_)
        return {"eos_token": ids, "eos_token_id": self._config.get("eos_token_id")}

    def vocabulary(self, embedding_rows: int | None) -> Vocabulary:
        path = self._files.file or self._find_vocabulary()
        if path.suffix != ".json":
            return load_rank_file(path, self._model_type, self._declared_tokens(), embedding_rows)
        if path.name.startswith("tekken"):
            return load_tekken(path, embedding_rows)
        lists = (self._config.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
        listed = [_token_text(entry) or "" for value in lists if isinstance(value, list) for entry in value]
        return load_definition(
            read_json(path),
            str(path),
            declared_tokens=self._declared_tokens(),
            special_texts=[*self.special_tokens().values(), *listed],
            embedding_rows=embedding_rows,
        )

    def _find_vocabulary(self) -> Path:
        others = [name for pattern in _VOCABULARY_GLOBS for name in self._files.names(pattern)]
        for name in (*_VOCABULARY_NAMES, *others):
            if path := self._files.path(name):
                return path
        advice = "name its .gguf file" if self._files.names("*.gguf") else "name one with --tokenizer"
        raise UnknownFormatError(f"{self._files.name} has no tokenizer.json and no rank file; {advice}")

    def _declared_tokens(self) -> dict[str, AddedToken]:
        try:
            return {
                msgspec.convert(entry, _TokenText).content: msgspec.convert(
                    {**entry, "id": int(id_)}, AddedToken
                )
                for id_, entry in (self._config.get("added_tokens_decoder") or {}).items()
            }
        except (AttributeError, TypeError, ValueError, msgspec.ValidationError) as error:
            raise SetupError(f"{self._where(_CONFIG)}: added_tokens_decoder: {error}") from error

    def _where(self, name: str) -> str:
        return f"{name} of {self._files.name}"


_TemplateField = str | list[_NamedTemplate] | dict[str, str] | None


def _token_text(value: object) -> str | None:
    """A token is named by its text, or by an object with that as its `content`."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None
