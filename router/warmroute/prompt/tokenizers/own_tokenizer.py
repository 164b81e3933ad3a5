"""A checkpoint's own tokenizer class, run through transformers under --trust-remote-code."""

import inspect
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from warmroute.errors import SetupError
from warmroute.prompt.model.files import ModelFiles, first_line
from warmroute.prompt.model.vocabulary import (
    AddedToken,
    Vocabulary,
    check_embedding_rows,
    describe_added_tokens,
    digest,
)
from warmroute.settings import RenderSettings


def own_code_file(files: ModelFiles) -> str | None:
    """The file of the checkpoint's own tokenizer class, if it names one."""
    auto_map = (files.json("tokenizer_config.json") or {}).get("auto_map")
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    names = [name for name in (classes if isinstance(classes, list) else [classes]) if isinstance(name, str)]
    file = f"{names[-1].rpartition('.')[0]}.py" if names else None
    return file if file and ("--" in file or files.path(file)) else None


def load_own_tokenizer(settings: RenderSettings) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise SetupError("--trust-remote-code needs: pip install 'warmroute[remote-code]'") from error
    source = settings.tokenizer or settings.model
    revision = None if settings.tokenizer else settings.revision
    try:
        return AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=True)
    except Exception as error:  # the checkpoint's code can raise anything
        raise SetupError(f"The tokenizer code of {source} failed to load: {first_line(error)}") from error


def source_digest(tokenizer: Any) -> str:
    """A hash of the tokenizer class's file, and of the files that it imports from the same folder."""
    from transformers.dynamic_module_utils import get_relative_import_files

    module = Path(inspect.getfile(type(tokenizer)))
    files = sorted({module, *map(Path, get_relative_import_files(module))})
    return xxhash.xxh3_128_hexdigest("\0".join(file.read_text("utf-8-sig") for file in files).encode())


class OwnVocabulary(Vocabulary):
    """For files that only the checkpoint's class can read. It may not be thread-safe, hence the lock."""

    engine = "remote-code"
    cut_rule = None

    def __init__(self, settings: RenderSettings, embedding_rows: int | None) -> None:
        self._tokenizer = tokenizer = load_own_tokenizer(settings)
        self._lock = threading.Lock()
        added = {
            token.content: AddedToken(id_, token.special, token.lstrip, token.rstrip)
            for id_, token in tokenizer.added_tokens_decoder.items()
        }
        ordinary = {text: id_ for text, id_ in tokenizer.get_vocab().items() if text not in added}
        check_embedding_rows(ordinary.values(), embedding_rows, f"The tokenizer of {settings.model}")
        super().__init__(added, embedding_rows)
        self._ids = ordinary | {text: token.id for text, token in self.added_tokens.items()}
        self._texts = {id_: text for text, id_ in self._ids.items()}
        self.size = 1 + max(self._texts)
        self.unknown_id = tokenizer.unk_token_id
        bare, with_special_tokens = self.encode("a"), tokenizer.encode("a")
        start = with_special_tokens.index(bare[0])
        self.prefix_ids, self.suffix_ids = (
            tuple(with_special_tokens[:start]),
            tuple(with_special_tokens[start + len(bare) :]),
        )
        self.fingerprint = digest(source_digest(tokenizer), ordinary, describe_added_tokens(added))

    def encode(self, text: str) -> list[int]:
        return self._encode(text, split_special_tokens=False)

    def encode_text(self, text: str) -> list[int]:
        return self._encode(text, split_special_tokens=True)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        known = [id_ for id_ in ids if id_ in self._texts]
        with self._lock:
            return str(self._tokenizer.decode(known, skip_special_tokens=skip_special_tokens))

    def token_text(self, token_id: int) -> str:
        return self._texts.get(token_id, "")

    def token_id(self, token_text: str) -> int | None:
        return self._ids.get(token_text)

    def encodes_piecewise(self, text: str) -> bool:
        # Given the whole text, the class would make ids of tokens that the model has no embedding for.
        return any(token in text for token in self.dropped_tokens)

    def _encode(self, text: str, **options: bool) -> list[int]:
        with self._lock:
            return list(self._tokenizer.encode(text, add_special_tokens=False, **options))
