"""A model's files, wherever they are and however they were saved."""

import codecs
import json
import logging
import re
from pathlib import Path

from warmroute.errors import SetupError
from warmroute.request import JsonObject

_log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".json", ".model", ".tiktoken")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tekken.json")
_LFS_POINTER = b"version https://git-lfs"


class ModelFiles:
    """A hub id, a folder, or a single file: a GGUF, or a tokenizer with its configuration beside it."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name = model
        self.file: Path | None = None
        self._folder: Path | None = None
        self._hub: _HubRepository | None = None
        location = Path(model).expanduser()
        if model and location.is_dir():
            self._folder = location
        elif location.is_file():
            self.file = _refuse_pointer(location)
            self._folder = None if self.is_gguf else location.parent
        elif _HUB_ID.fullmatch(model) and not model.endswith(_FILE_SUFFIXES):
            self._hub = _HubRepository(model, revision)
        else:
            raise SetupError(f"{model!r} is not a folder, a file or a hub id")

    @property
    def is_gguf(self) -> bool:
        return self.file is not None and (
            self.file.suffix.lower() == ".gguf" or _head(self.file, 4) == b"GGUF"
        )

    def path(self, name: str) -> Path | None:
        """Where the file is on this machine, downloaded if need be. None if the model has no such file."""
        if self._hub is not None:
            path = self._hub.download(name)
        else:
            path = self._folder / name if self._folder else None
        # A dangling link, as in a hub cache copied without its blobs, is a fault and not an absent file.
        return _refuse_pointer(path) if path and (path.exists() or path.is_symlink()) else None

    def text(self, name: str) -> str | None:
        path = self.path(name)
        return None if path is None else read_text(path)

    def template(self, name: str) -> str | None:
        path = self.path(name)
        return None if path is None else read_template(path)

    def json(self, name: str) -> JsonObject | None:
        path = self.path(name)
        return None if path is None else read_json(path)

    def names(self, pattern: str) -> list[str]:
        """The names that match a glob. A hub repository gives none, since a mirror may not list it."""
        if self._folder is None:
            return []
        return sorted(path.relative_to(self._folder).as_posix() for path in self._folder.glob(pattern))


def read_text(path: Path) -> str:
    """The text without a byte order mark, and with every line end as a newline."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text (byte {error.start})") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_template(path: Path) -> str:
    """Refuses a file that is plainly not a template, since Jinja would accept any text."""
    source = read_text(_refuse_pointer(path))
    if not source.strip():
        raise SetupError(f"{path} is empty, where a chat template should be")
    if path.suffix == ".json":
        raise SetupError(f"{path} is JSON; save its chat_template as a file of its own")
    return source


def read_json(path: Path) -> JsonObject:
    try:
        # Python's parser, because transformers writes Infinity and NaN into configurations.
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return value


def _head(path: Path, byte_count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(byte_count)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


def _refuse_pointer(path: Path) -> Path:
    if _head(path, 64).removeprefix(codecs.BOM_UTF8).startswith(_LFS_POINTER):
        raise SetupError(
            f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"
        )
    return path


class _HubRepository:
    def __init__(self, name: str, revision: str | None) -> None:
        from huggingface_hub import try_to_load_from_cache

        self._name = name
        self._revision = revision
        self._paths: dict[str, Path | None] = {}
        self._is_unreachable = False
        try:
            cached = [try_to_load_from_cache(name, file, revision=revision) for file in _TOKENIZER_FILES]
        except ValueError as error:
            raise SetupError(f"{name!r} is not a folder, a file or a hub id") from error
        self._was_cached = any(isinstance(path, str) for path in cached)

    def download(self, name: str) -> Path | None:
        if name not in self._paths:
            self._paths[name] = self._download(name)
        return self._paths[name]

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(
                    self._name, name, revision=self._revision, local_files_only=self._is_unreachable
                )
            )
        except errors.LocalEntryNotFoundError as error:
            if _http_status(error.__cause__) != 404:  # a mirror answers 404 for a file that does not exist
                self._go_on_from_cache(name, error)
        except errors.EntryNotFoundError:
            pass
        except errors.GatedRepoError as error:
            raise SetupError(
                f"{self._name} is a gated model: accept its terms on the hub, then set HF_TOKEN"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise SetupError(f"{self._name} has no revision {self._revision!r}") from error
        except errors.RepositoryNotFoundError as error:
            raise SetupError(
                f"{self._name} is neither a folder here nor a model on the hub (a private one needs HF_TOKEN)"
            ) from error
        except Exception as error:  # the hub's HTTP client, whose errors these are, changes between releases
            raise SetupError(f"cannot download {name} of {self._name}: {first_line(error)}") from error
        return None

    def _go_on_from_cache(self, name: str, error: Exception) -> None:
        """The hub cannot be reached. Goes on with the cached files if there are any, and otherwise raises."""
        if self._is_unreachable:
            return
        if not self._was_cached and (status := _http_status(error.__cause__)) in (401, 403):
            raise SetupError(
                f"the hub answers {status} for {self._name}: if it is gated, accept its terms, set HF_TOKEN"
            ) from error
        if not self._was_cached:
            raise SetupError(
                f"{self._name} is not a folder here, is not in the hub's cache, and cannot be downloaded: "
                f"{first_line(error.__cause__ or error)}"
            ) from error
        self._is_unreachable = True
        _log.warning("the hub gave no answer for %s of %s; using only the cached files", name, self._name)


def _http_status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit into a one-line error."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
