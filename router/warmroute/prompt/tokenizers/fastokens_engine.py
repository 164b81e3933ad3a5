"""The fast engine: fastokens, set up to do nothing but split and merge pure text."""

from __future__ import annotations

import base64
import tempfile
from array import array
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from warmroute.prompt.model.vocabulary import TextEngine
from warmroute.prompt.tokenizers import patterns
from warmroute.prompt.tokenizers.pipeline import Pipeline

if TYPE_CHECKING:
    import fastokens  # type: ignore[import-untyped]
    import tokenizers

# SmolLM2 splits at digits and then by GPT-2's pattern. This does both at once, which fastokens runs five
# times as fast. Each digit is a piece of its own, so white space before one matches as at a text's end.
_DIGITS_THEN_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"


class _Definition(msgspec.Struct):
    model: msgspec.Raw


def from_tokenizer(reference: tokenizers.Tokenizer, pipeline: Pipeline) -> TextEngine:
    import fastokens

    if splits := pipeline.byte_level_splits():
        merged = [_DIGITS_THEN_GPT2] if splits == [patterns.DIGIT, patterns.GPT2] else splits
        pipeline = Pipeline.byte_level(merged, nfc=bool(pipeline.normalizers))
    model = msgspec.json.decode(reference.to_str(), type=_Definition).model
    definition = msgspec.json.encode({**pipeline.definition(), "added_tokens": [], "model": model})
    return _encoder(fastokens.Tokenizer.from_json_str(definition.decode()))


def from_ranks(ranks: Mapping[bytes, int], pattern: str) -> TextEngine:
    import fastokens

    # It reads ranks only from a file, and only if they start at zero, which Tekken's do not.
    first = min(ranks.values())
    with tempfile.NamedTemporaryFile(suffix=".tiktoken") as file:
        file.writelines(b"%s %d\n" % (base64.b64encode(token), rank - first) for token, rank in ranks.items())
        file.flush()
        encode = _encoder(fastokens.Tokenizer.from_tiktoken(file.name, pattern, {}))
    return (lambda text: array("I", [first + rank for rank in encode(text)])) if first else encode


def _encoder(engine: fastokens.Tokenizer) -> TextEngine:
    # The flat form makes no Python object for a token, and releases the GIL.
    return lambda text: array("I", engine.encode_batch_flat([text])[0])
