"""The fast engine: fastokens, set up to do nothing but split and merge pure text."""

from __future__ import annotations

from array import array
from typing import TYPE_CHECKING

from warmroute.prompt.formats.pipeline import Pipeline
from warmroute.prompt.vocabulary import TextEngine

if TYPE_CHECKING:
    import tokenizers


def from_tokenizer(reference: tokenizers.Tokenizer, pipeline: Pipeline) -> TextEngine:
    import fastokens

    engine = fastokens.Tokenizer.from_json_str(reference.to_str())
    return lambda text: array("I", engine.encode_batch_flat([text])[0])
