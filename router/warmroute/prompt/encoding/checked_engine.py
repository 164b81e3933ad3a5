"""Encodes pure text with the fast tokenizer, and falls back to the reference if a spot check differs."""

import ctypes
import logging
import threading
from array import array
from collections.abc import Callable, Iterator
from functools import lru_cache

from warmroute.prompt.model.files import first_line
from warmroute.prompt.model.vocabulary import TextEngine, Vocabulary

_log = logging.getLogger(__name__)

# The reference is some sixty times slower, so checking one character in 1024 adds about 6%.
_CHECK_ONE_IN = 1024
_SHORT_TEXT_CHARS = 2  # such as the line break after each message, which is worth caching
_LONGEST_CHECKED_CHARS = 8192
_SAMPLED_TOKENS = 2000
_PROBES = (
    "It's 1234567 o'clock; we'LL see, I'M told they'Re 3.14159e-10 apart.",
    "def f(x):\n\tif x  >=  10:\r\n        return {'a/b': [1, 22, 333]}\n\n\n  1. first\n\n2) second  \n ",
    "HTTPServer parseJSON snake_case ALLCAPS ǅungla ſ'ſ x.\n/y ?!...---===>",
    "naïve cafe\u0301 \u212b \u1112\u1161\u11ab q\u0323\u0307 việc İstanbul ½ ² ٣٤٥٦ Ⅻ",
    "你好，世界。漢字、かなカナー々〆〇 한국어 Привет! مرحبا नमस्ते สวัสดี",
    "👩\u200d👩\u200d👧 🇫🇷 \U0001fae0\ufe0f \ufeff\ufffd\U000f0000",
    # Letters and marks of Unicode 10 to 17, on which two libraries of different ages would disagree.
    "a\u1df6\u0323 a\u0898\u0323 x\U0001e4d0's x\u1c89's x\U00010d4a's x\ua7ce's x\U000323b0's 1\U00011de023",
    "\x00\x1c\x1f\x7f\x85\xa0\u180e\u2028\u3000 ▁x ▁▁",
    " " * 70 + "a" * 300 + "\n" * 40 + "=" * 200 + "7" * 50,
)


class CheckedEngine:
    def __init__(self, vocabulary: Vocabulary, *, fast: bool, on_fall_back: Callable[[], None]) -> None:
        self.fallback_count = 0
        self._vocabulary = vocabulary
        self._on_fall_back = on_fall_back
        self._lock = threading.Lock()
        self._chars_until_check = 0
        self._encode_short = lru_cache(maxsize=4096)(self._reference)
        self._fast = self._load_agreeing() if fast else None
        _return_freed_memory()

    @property
    def name(self) -> str:
        return self._vocabulary.engine if self._fast is None else "fastokens"

    def encode(self, text: str) -> "array[int]":
        """Returns an array that may be shared, so the caller must not change it."""
        if len(text) <= _SHORT_TEXT_CHARS:
            return self._encode_short(text)
        fast = self._fast
        if fast is None:
            return self._reference(text)
        try:
            ids = fast(text)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in Rust is not an Exception
            self._fall_back(f"failed with {type(error).__name__}")
            return self._reference(text)
        self._chars_until_check -= len(text)
        if self._chars_until_check > 0 or len(text) > _LONGEST_CHECKED_CHARS:
            return ids
        self._chars_until_check = len(text) * _CHECK_ONE_IN
        expected = self._reference(text)
        if ids != expected:
            self._fall_back("gave other ids than the reference")
        return expected

    def _reference(self, text: str) -> "array[int]":
        return array("I", self._vocabulary.encode_text(text))

    def _fall_back(self, reason: str) -> None:
        with self._lock:
            if self._fast is None:
                return
            self._fast = None
            self.fallback_count += 1
        self._on_fall_back()
        _log.error("fastokens %s; %s encodes all prompts from now on", reason, self._vocabulary.engine)

    def _load_agreeing(self) -> TextEngine | None:
        try:
            fast = self._vocabulary.load_fast_engine()
            if fast is None or all(fast(text) == self._reference(text) for text in self._probes()):
                return fast
            reason = "its ids differ from the reference's"
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            reason = first_line(error)
        _log.warning("fastokens is not used for this model, so new text is slower to encode: %s", reason)
        return None

    def _probes(self) -> Iterator[str]:
        """Awkward text, and words from all over this vocabulary, which exercise its own merges."""
        yield from _PROBES
        size = self._vocabulary.size
        words = [self._vocabulary.decode([id_]) for id_ in range(0, size, max(1, size // _SAMPLED_TOKENS))]
        yield "".join(words)
        yield "\n".join(words)


def _return_freed_memory() -> None:
    """Loading a vocabulary frees tens of megabytes, which glibc keeps unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
