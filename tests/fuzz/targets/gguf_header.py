"""A GGUF's header, from its bytes to a checkpoint that encodes."""

import struct
import tempfile
from pathlib import Path

from tests.prompt.tokenizers.test_gguf import ggml, write
from tests.support.rendering import checkpoint_for
from warmroute.errors import SetupError

WORDS = [
    *(struct.pack("<I", kind) for kind in range(14)),
    *(struct.pack("<Q", count) for count in (0, 1, 2**31, 2**32, 2**63, 2**64 - 1)),
    struct.pack("<IIQ", 9, 9, 1),
    struct.pack("<f", float("nan")),
    b"llama",
    b"gpt2",
    b"phi3",
]
_KEYS = [
    ggml(model="gpt2", pre="qwen2", tokens=["a", "b", "ab", "<e>"], token_type=[1, 1, 1, 3], merges=["a b"])
    | ggml(eos_token_id=3, add_eos_token=True)
    | {"tokenizer.chat_template": "{{ messages }}", "llama.context_length": 64},
    ggml(model="llama", tokens=["<unk>", "<s>", "▁", "a", "▁a"], token_type=[2, 3, 1, 1, 1], bos_token_id=1)
    | ggml(scores=[0.0, 0.0, -1.0, -2.0, -3.0], add_space_prefix=True),
]


def seeds():
    with tempfile.TemporaryDirectory() as folder:
        return [write(Path(folder) / f"{at}.gguf", keys).read_bytes() for at, keys in enumerate(_KEYS)]


def check(data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        path.write_bytes(data)
        try:
            vocabulary = checkpoint_for(path).vocabulary
        except SetupError:
            return
    vocabulary.decode(vocabulary.encode("a ab <e><s>"))
