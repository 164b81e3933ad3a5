"""What a model's files say about its prompts, whatever their format."""

from collections.abc import Iterator, Mapping

import msgspec

from warmroute.errors import SetupError
from warmroute.prompt.model.files import ModelFiles
from warmroute.prompt.model.vocabulary import UnknownFormatError, Vocabulary
from warmroute.prompt.tokenizers.folder import TokenizerFolder
from warmroute.prompt.tokenizers.gguf import GgufFile
from warmroute.prompt.tokenizers.own_tokenizer import OwnVocabulary, own_code_file
from warmroute.request import JsonObject
from warmroute.settings import RenderSettings

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")


class Checkpoint(msgspec.Struct, kw_only=True, frozen=True):
    files: ModelFiles
    tokenizer_files: ModelFiles
    config: JsonObject
    model_type: str | None
    architectures: list[str]
    templates: dict[str, str]  # the tokenizer's, by name: "default", "tool_use"
    processor_template: str | None
    special_tokens: dict[str, str]  # bos_token, eos_token and the like, as templates see them
    stop_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]  # what a worker uses if the request says nothing
    context_tokens: int | None  # a worker's own limit takes precedence
    attention_chunk_tokens: int | None  # of a model with chunked local attention
    vocabulary: Vocabulary


def load_checkpoint(settings: RenderSettings) -> Checkpoint:
    files = ModelFiles(settings.model, settings.revision)
    has_own_tokenizer = settings.tokenizer in (None, settings.model)
    tokenizer_files = files if has_own_tokenizer else ModelFiles(settings.tokenizer or "")
    gguf = GgufFile(files.file) if files.file and files.is_gguf else None
    # A GGUF names its architecture as llama.cpp does, so the original model's configuration takes precedence.
    config_files = tokenizer_files if gguf else files
    config = (gguf.config() if gguf else {}) | _read_config(config_files)
    named_type = config.get("model_type") or _text_config(config).get("model_type")
    model_type = named_type if isinstance(named_type, str) else None

    tokenizer: GgufFile | TokenizerFolder
    if tokenizer_files.file and tokenizer_files.is_gguf:
        tokenizer = gguf if gguf and has_own_tokenizer else GgufFile(tokenizer_files.file)
    else:
        tokenizer = TokenizerFolder(tokenizer_files, model_type)
    embedding_rows = _positive(config, "vocab_size")
    try:
        vocabulary = tokenizer.vocabulary(embedding_rows)
    except UnknownFormatError as error:
        if (code_file := own_code_file(tokenizer_files)) is None:
            raise
        if not settings.trust_remote_code:
            raise SetupError(f"{error}, or pass --trust-remote-code to run its {code_file}") from error
        vocabulary = OwnVocabulary(settings, embedding_rows)

    generation = config_files.json("generation_config.json") or {}
    stop_values = _configured_stop_values(config_files, config, generation)
    if isinstance(tokenizer, TokenizerFolder):
        stop_values[f"tokenizer_config.json of {tokenizer_files.name}"] = tokenizer.stop_values(vocabulary)
    stop_values |= {str(s.path): s.stop_values() for s in (gguf, tokenizer) if isinstance(s, GgufFile)}
    architectures = config.get("architectures")
    return Checkpoint(
        files=files,
        tokenizer_files=tokenizer_files,
        config=config,
        model_type=model_type,
        architectures=[str(name) for name in architectures] if isinstance(architectures, list) else [],
        templates=tokenizer.templates() or (gguf.templates() if gguf else {}),
        processor_template=_processor_template(tokenizer_files),
        special_tokens={**vocabulary.named_tokens, **tokenizer.special_tokens()},
        stop_ids=tuple(sorted(set(_checked_ids(stop_values, vocabulary.size)))),
        sampling_defaults={
            name: generation[name]
            for name in ("temperature", "top_p")
            if isinstance(generation.get(name), int | float)
        },
        context_tokens=_context_tokens(config),
        attention_chunk_tokens=_positive(config, "attention_chunk_size"),
        vocabulary=vocabulary,
    )


def _read_config(files: ModelFiles) -> JsonObject:
    return files.json("config.json") or files.json("params.json") or {}  # the second is Mistral's own format


def _text_config(config: JsonObject) -> JsonObject:
    """A multimodal model keeps its language model's settings apart."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else {}


def _positive(config: JsonObject, *keys: str) -> int | None:
    values = (section.get(key) for section in (_text_config(config), config) for key in keys)
    return next((value for value in values if type(value) is int and value > 0), None)


def _context_tokens(config: JsonObject) -> int | None:
    """The stated length, or more where the position encoding is scaled beyond it."""
    stated = _positive(config, *_CONTEXT_KEYS)
    section = _text_config(config) or config
    scaling = section.get("rope_scaling") or section.get("rope_parameters")
    if stated is None or not isinstance(scaling, dict) or not isinstance(scaling.get("factor"), int | float):
        return stated
    if scaling.get("rope_type", scaling.get("type")) not in ("yarn", "linear", "dynamic"):
        return stated
    return max(
        stated, int((_positive(scaling, "original_max_position_embeddings") or stated) * scaling["factor"])
    )


def _processor_template(files: ModelFiles) -> str | None:
    """A multimodal processor's template, where it is kept apart from the tokenizer's."""
    for name in ("chat_template.json", "processor_config.json"):
        template = (files.json(name) or {}).get("chat_template")
        if isinstance(template, str) and template:
            # A processor, too, takes the Jinja file before any other.
            return files.template("chat_template.jinja") or template
    return None


def _configured_stop_values(
    files: ModelFiles, config: JsonObject, generation: JsonObject
) -> dict[str, Mapping[str, object]]:
    return {
        f"config.json of {files.name}": {
            "eos_token_id": config.get("eos_token_id"),
            "text_config.eos_token_id": _text_config(config).get("eos_token_id"),
        },
        f"generation_config.json of {files.name}": {"eos_token_id": generation.get("eos_token_id")},
    }


def _checked_ids(values_by_file: Mapping[str, Mapping[str, object]], vocabulary_size: int) -> Iterator[int]:
    for file, values in values_by_file.items():
        for key, value in values.items():
            for id_ in value if isinstance(value, list) else [value]:
                if id_ is None:
                    continue
                if type(id_) is not int:
                    shown = msgspec.json.encode(id_).decode()
                    raise SetupError(f"{file}: {key} holds {shown}, which is not a token id")
                if not 0 <= id_ < vocabulary_size:
                    raise SetupError(
                        f"{file}: {key} holds {id_}, outside the vocabulary of {vocabulary_size} tokens"
                    )
                yield id_
