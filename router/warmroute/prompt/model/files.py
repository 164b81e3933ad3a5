"""A model's files, wherever they are and however they were saved."""

import codecs
import contextlib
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
        elif is_hub_id(model):
            self._hub = _HubRepository(model, revision)
        else:
            raise SetupError(f"{model!r} is not a folder, a file or a hub id")

    @property
    def is_gguf(self) -> bool:
        return self.file is not None and (
            self.file.suffix.lower() == ".gguf" or _head(self.file, 4) == b"GGUF"
        )

    @property
    def commit(self) -> str | None:
        """The hub's commit from which its files have come."""
        return self._hub.snapshot.name if self._hub and self._hub.snapshot else None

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


def is_hub_id(model: str) -> bool:
    is_name = _HUB_ID.fullmatch(model) and not model.endswith(_FILE_SUFFIXES)
    return bool(is_name) and not Path(model).exists()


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
    """All files come from one commit. One is absent only if the hub has said so, now or earlier."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.snapshot: Path | None = None  # the commit's folder in the cache, once a file has come from it
        self._name = name
        self._revision = revision
        self._paths: dict[str, Path | None] = {}
        self._denied_names: set[str] = set()  # for which a mirror has just answered 404
        self._has_failed = False
        try:
            self._was_cached = any(isinstance(self._cached(file), str) for file in _TOKENIZER_FILES)
        except ValueError as error:
            raise SetupError(f"{name!r} is not a folder, a file or a hub id") from error

    def download(self, name: str) -> Path | None:
        if name not in self._paths:
            self._paths[name] = path = self._download(name)
            snapshot = path.parents[name.count("/")] if path else self.snapshot
            if self.snapshot not in (None, snapshot):
                raise SetupError(f"the hub gave files of two commits of {self._name}; try again")
            self.snapshot = snapshot
            self._record_denials()
        return self._paths[name]

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        if self._has_failed:  # each further failure would take its retries
            if isinstance(cached := self._cached(name), str):
                return Path(cached)
            if self._is_recorded_absent(name):
                return None
        try:
            return Path(hf_hub_download(self._name, name, revision=self._revision))
        except errors.RevisionNotFoundError as error:
            raise SetupError(f"{self._name} has no revision {self._revision!r}") from error
        except Exception as error:  # the hub's HTTP client, whose errors these are, changes between releases
            if isinstance(error, errors.LocalEntryNotFoundError) and _http_status(error.__cause__) == 404:
                self._denied_names.add(name)
            elif isinstance(error, errors.LocalEntryNotFoundError) or not isinstance(
                error, errors.EntryNotFoundError
            ):
                self._go_on_without(name, error)
        return None

    def _go_on_without(self, name: str, error: Exception) -> None:
        """The hub has not said whether the file exists. Raises unless the cache can stand in for it."""
        from huggingface_hub import constants

        if self._is_recorded_absent(name):
            if not self._has_failed:
                _log.warning("the hub gave no answer for %s of %s; using its cache", name, self._name)
        elif self._was_cached and constants.HF_HUB_OFFLINE:
            # The operator vouches for the cache, and an offline worker reads it in the same way.
            _log.warning("offline, so %s is taken to have no %s, which is not cached", self._name, name)
        else:
            raise SetupError(self._explain(name, error)) from error
        self._has_failed = True

    def _explain(self, name: str, error: Exception) -> str:
        from huggingface_hub import errors

        model, cause = self._name, first_line(error.__cause__ or error)
        if isinstance(error, errors.GatedRepoError):
            text = f"{model} is a gated model: accept its terms on the hub, then set HF_TOKEN"
        elif isinstance(error, errors.RepositoryNotFoundError):
            text = f"{model} is neither a folder here nor a model on the hub (a private one needs HF_TOKEN)"
        elif (status := _http_status(error.__cause__)) in (401, 403):
            text = f"the hub answers {status} for {model}: if it is gated, accept its terms, set HF_TOKEN"
        elif self._was_cached or self.snapshot:
            text = f"cannot download {name} of {model}, or learn that there is none: {cause}"
        else:
            text = (
                f"{model} is not a folder here, is not in the hub's cache, and cannot be downloaded: {cause}"
            )
        return text + ". If the cache holds all its files, set HF_HUB_OFFLINE=1" * self._was_cached

    def _cached(self, name: str) -> object:
        """The file's path, a mark that it does not exist, or None if the cache does not know."""
        from huggingface_hub import try_to_load_from_cache

        revision = self.snapshot.name if self.snapshot else self._revision
        return try_to_load_from_cache(self._name, name, revision=revision)

    def _is_recorded_absent(self, name: str) -> bool:
        from huggingface_hub import _CACHED_NO_EXIST, errors, get_cached_repo_tree

        if self._cached(name) is _CACHED_NO_EXIST:
            return True
        try:  # `hf download` leaves the list of the commit's files
            revision = self.snapshot.name if self.snapshot else self._revision
            return all(file.path != name for file in get_cached_repo_tree(self._name, revision=revision))
        except errors.CachedRepoTreeNotFoundError:
            return False

    def _record_denials(self) -> None:
        """The library records only the hub's own 404, which has an error code."""
        while self.snapshot and self._denied_names:
            mark = self.snapshot.parent.parent / ".no_exist" / self.snapshot.name / self._denied_names.pop()
            with contextlib.suppress(OSError):  # a cache may be read-only
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()


def _http_status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit into a one-line error."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
