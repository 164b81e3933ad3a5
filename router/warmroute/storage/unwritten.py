"""Files with the usage that a router could not write before it stopped. The next one to start writes it."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from warmroute.errors import SetupError
from warmroute.storage.rows import SUMS, AuditEntry, Batch, UsageGroup


class _SavedBatch(msgspec.Struct):
    number: int
    usage: list[tuple[UsageGroup, dict[str, int | float]]]  # sums by name, since a release may add some
    audit: list[AuditEntry]


class _File(msgspec.Struct):
    format: Literal[1]
    writer: str
    batches: list[_SavedBatch]


def save(folder: Path, batches: list[Batch]) -> Path:
    """The batches are one writer's, in order. Raises OSError."""
    saved = [
        _SavedBatch(
            batch.number,
            [(group, dict(zip(SUMS, sums, strict=True))) for group, sums in batch.usage.items()],
            batch.audit,
        )
        for batch in batches
    ]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = folder / f"{batches[0].writer}.part"
    with draft.open("wb") as file:
        file.write(msgspec.json.encode(_File(1, batches[0].writer, saved)))
        file.flush()
        os.fsync(file.fileno())
    return draft.rename(draft.with_suffix(".json"))


def load(folder: Path) -> dict[Path, list[Batch]]:
    """Several processes may load one file, since the database counts a batch only once."""
    found = {}
    for path in folder.glob("*.json"):
        try:
            file = msgspec.json.decode(path.read_bytes(), type=_File)
        except FileNotFoundError:
            continue  # another process has written it to the database, and deleted it
        except (OSError, msgspec.DecodeError) as error:
            raise SetupError(f"the unwritten usage in {path} cannot be read: {error}") from None
        found[path] = [
            Batch(
                file.writer,
                each.number,
                {group: [sums.get(name, 0) for name in SUMS] for group, sums in each.usage},
                each.audit,
            )
            for each in file.batches
        ]
    return found
