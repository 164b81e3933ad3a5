"""Vocabularies kept as a list of ranked byte strings, for which tiktoken is the reference."""

import base64
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from warmroute.errors import SetupError
from warmroute.prompt.model.files import first_line, read_json, read_text
from warmroute.prompt.model.vocabulary import (
    AddedToken,
    TextEngine,
    UnknownFormatError,
    Vocabulary,
    check_embedding_rows,
    describe_added_tokens,
    digest,
)
from warmroute.prompt.tokenizers import fastokens_engine, patterns
from warmroute.prompt.tokenizers.rank_families import TEKKEN_CONTROLS, RankFamily, identify_family

# Meta's and Moonshot's tokenizers cut text at these lengths, in code points, since tiktoken fails on longer.
_WINDOW_CHARS = 400_000
_RUN_CHARS = 25_000
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_RUN_CHARS + 1},}}|(?<!\s)\s{{{_RUN_CHARS + 1},}}")
_RUN_END = re.compile(r"\s\S|\S\s")

# How transformers shows the bytes of a token: printable ones as they are, and the rest from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_CHARACTER_OF_BYTE = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}
BYTE_OF_CHARACTER = {spelling: byte for byte, spelling in _CHARACTER_OF_BYTE.items()}


def load_rank_file(
    path: Path, model_type: str | None, declared_tokens: Mapping[str, AddedToken], embedding_rows: int | None
) -> Vocabulary:
    """A file with one base64 token and its rank on each line."""
    with path.open("rb") as file:
        if file.read(1) == b"\n" and b"\x15" in file.read(64):
            raise UnknownFormatError(
                f"{path} is a SentencePiece model; name a tokenizer.json of it with --tokenizer"
            )
    ranks = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError as error:
            raise SetupError(f"{path}, line {number}: expected a base64 token and its rank") from error
    _require_whole(ranks, path)
    check_embedding_rows(ranks.values(), embedding_rows, str(path))
    ranks_digest = _digest_ranks(ranks)
    family = identify_family(path, ranks_digest, model_type)
    added = family.added_tokens(path, len(ranks), declared_tokens)
    return _TiktokenVocabulary(ranks, ranks_digest, family, added, embedding_rows)


def load_tekken(path: Path, embedding_rows: int | None) -> Vocabulary:
    """Mistral's file, which names its own pattern and keeps the lowest ids for control tokens."""
    content = read_json(path)
    try:
        config = content["config"]
        slot_count = config["default_num_special_tokens"]
        entries = content["vocab"][: config["default_vocab_size"] - slot_count]
        ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] + slot_count for entry in entries}
        listed = {entry["rank"]: entry["token_str"] for entry in content.get("special_tokens") or ()}
        names = listed or dict(enumerate(TEKKEN_CONTROLS))
        added = {names.get(id_, f"<SPECIAL_{id_}>"): AddedToken(id_, True) for id_ in range(slot_count)}
        check_embedding_rows(ranks.values(), embedding_rows, str(path))
        _require_whole(ranks, path)
        family = RankFamily(config["pattern"], bos="<s>", endings=("</s>",))
        return _TiktokenVocabulary(ranks, _digest_ranks(ranks), family, added, None)
    except (KeyError, TypeError, ValueError) as error:
        raise SetupError(
            f"{path} is not a Tekken file: {type(error).__name__} {first_line(error)}"
        ) from error


def _require_whole(ranks: Mapping[bytes, int], path: Path) -> None:
    numbers = set(ranks.values())
    has_bytes = all(bytes([byte]) in ranks for byte in range(256))
    if not has_bytes or min(numbers) < 0 or not len(ranks) == len(numbers) == max(numbers) - min(numbers) + 1:
        raise SetupError(f"{path} is incomplete: it needs all 256 bytes, and each rank exactly once")


def _digest_ranks(ranks: Mapping[bytes, int]) -> str:
    return digest(min(ranks.values()), [token.hex() for token in sorted(ranks, key=ranks.__getitem__)])


class _TiktokenVocabulary(Vocabulary):
    engine = "tiktoken"

    def __init__(
        self,
        ranks: dict[bytes, int],
        ranks_digest: str,
        family: RankFamily,
        added: dict[str, AddedToken],
        embedding_rows: int | None,
    ) -> None:
        import tiktoken

        super().__init__(added, embedding_rows)
        added = self.added_tokens
        self._family = family
        self._ranks = ranks
        self._added_texts = {token.id: text for text, token in added.items()}
        self._encoding = tiktoken.Encoding(
            "warmroute",
            pat_str=family.pattern,
            mergeable_ranks=ranks,
            special_tokens={text: token.id for text, token in added.items()},
        )
        self.size = self._encoding.n_vocab
        self.prefix_ids = (added[family.bos].id,) if family.bos in added else ()
        self.ending_tokens = tuple(text for text in family.endings if text in added)
        named = zip(("bos_token", "eos_token"), (family.bos, *family.endings), strict=False)
        self.named_tokens = {name: text for name, text in named if text in added}
        self.forces_cuts = family.cuts_long_text
        self.cut_rule = patterns.cut_rule_for([family.pattern])
        rules = [family.pattern, family.nfc, family.cuts_long_text, self.prefix_ids]
        self.fingerprint = digest(ranks_digest, rules, describe_added_tokens(added))

    def encode(self, text: str) -> list[int]:
        chunks = (text[start:end] for start, end in pairwise([0, *self.forced_cuts(text), len(text)]))
        return [
            id_ for c in chunks for id_ in self._encoding.encode(self._normalize(c), allowed_special="all")
        ]

    def encode_text(self, text: str) -> list[int]:
        return self._encoding.encode_ordinary(self._normalize(text))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        silent_ids = self._unused_ids | self._special_ids if skip_special_tokens else self._unused_ids
        return self._encoding.decode([id_ for id_ in ids if id_ < self.size and id_ not in silent_ids])

    def token_text(self, token_id: int) -> str:
        if token_id in self._added_texts:
            return self._added_texts[token_id]
        if token_id >= self.size or token_id in self._unused_ids:
            return ""
        return (
            self._encoding.decode_single_token_bytes(token_id).decode("latin-1").translate(_CHARACTER_OF_BYTE)
        )

    def token_id(self, token_text: str) -> int | None:
        if token_text in self.added_tokens:
            return self.added_tokens[token_text].id
        try:
            return self._ranks.get(token_text.translate(BYTE_OF_CHARACTER).encode("latin-1"))
        except UnicodeEncodeError:
            return None

    def load_fast_engine(self) -> TextEngine | None:
        fast = fastokens_engine.from_ranks(self._ranks, self._family.pattern)
        return (lambda text: fast(self._normalize(text))) if self._family.nfc else fast

    def forced_cuts(self, text: str) -> list[int]:
        if not self._family.cuts_long_text or len(text) <= _RUN_CHARS:
            return []
        cuts: list[int] = []
        for start in range(0, len(text), _WINDOW_CHARS):
            cuts += [start] if start else []
            cuts += _cuts_in_long_runs(text, start, min(start + _WINDOW_CHARS, len(text)))
        return cuts

    def encodes_piecewise(self, text: str) -> bool:
        return not self._family.nfc or unicodedata.is_normalized("NFC", text)

    def _normalize(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self._family.nfc else text

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(token.id for token in self.added_tokens.values() if token.special)

    @cached_property
    def _unused_ids(self) -> frozenset[int]:
        return frozenset(range(self.size)).difference(self._ranks.values(), self._added_texts)


def _cuts_in_long_runs(text: str, start: int, end: int) -> Iterable[int]:
    # A quick test first: a run that is too long must cover one of these half-length stretches entirely.
    step = _RUN_CHARS // 2
    if all(_RUN_END.search(text, at, at + step) for at in range(start, end - step + 1, step)):
        return
    for run in _LONG_RUN.finditer(text[start:end]):
        yield from range(start + run.start() + _RUN_CHARS, start + run.end(), _RUN_CHARS)
