"""What each `tokenizer.ggml.pre` name stands for. A GGUF stores the name and nothing else about it."""

import msgspec

from warmroute.prompt.formats import patterns


class ByteLevelRules(msgspec.Struct, frozen=True):
    splits: tuple[str, ...]  # applied one after the other
    nfc: bool = False
    ignore_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # for a file that does not say


_DEEPSEEK1_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK1_SYMBOLS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK1_LETTERS = r"\s?\p{L}+"

_RULES = {
    ("qwen2", "deepseek-r1-qwen"): ByteLevelRules((patterns.QWEN2,), nfc=True),
    ("qwen35",): ByteLevelRules((patterns.QWEN35,), nfc=True),
    ("llama-bpe", "llama3", "llama-v3"): ByteLevelRules(
        (patterns.LLAMA3,), ignore_merges=True, adds_bos=True
    ),
    ("glm4", "glm5"): ByteLevelRules((patterns.LLAMA3,), ignore_merges=True),
    ("dbrx",): ByteLevelRules((patterns.LLAMA3,)),
    ("gpt-4o", "llama4", "kanana2", "talkie"): ByteLevelRules((patterns.O200K,), ignore_merges=True),
    ("minimax-m2",): ByteLevelRules((patterns.O200K,)),
    ("tekken", "pixtral"): ByteLevelRules((patterns.TEKKEN,), ignore_merges=True, adds_bos=True),
    ("kimi-k2",): ByteLevelRules((patterns.KIMI,), ignore_merges=True),
    ("deepseek-v3",): ByteLevelRules(
        (patterns.THREE_DIGITS, patterns.DEEPSEEK3_IDEOGRAPHS, patterns.DEEPSEEK3_WORDS)
    ),
    ("deepseek-llm",): ByteLevelRules(
        (r"[\r\n]", _DEEPSEEK1_LETTERS, _DEEPSEEK1_SYMBOLS, r"\s+$", _DEEPSEEK1_IDEOGRAPHS, patterns.DIGIT)
    ),
    ("deepseek-coder",): ByteLevelRules(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK1_IDEOGRAPHS, patterns.DIGIT)
    ),
    ("falcon",): ByteLevelRules((patterns.FALCON_SYMBOLS, patterns.GPT2, patterns.FALCON_DIGITS)),
    ("smollm", "starcoder", "refact", "command-r"): ByteLevelRules((patterns.DIGIT, patterns.GPT2)),
    ("gpt-2",): ByteLevelRules((patterns.GPT2,)),
}
BYTE_LEVEL_RULES = {name: rules for names, rules in _RULES.items() for name in names}
