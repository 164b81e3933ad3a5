"""What each `tokenizer.ggml.pre` name stands for. A GGUF stores the name and nothing else about it."""

import msgspec

from warmroute.prompt.tokenizers import patterns


class ByteLevelRules(msgspec.Struct, frozen=True):
    splits: tuple[str, ...]  # applied one after the other
    nfc: bool = False
    ignore_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # for a file that does not say


_DEEPSEEK1_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK1_SYMBOLS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
# The cased letters, listed one by one in DeepSeek's own file.
_DEEPSEEK1_LETTERS = (
    "\\s?[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4"
    "\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113"
    "\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e"
    "\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f"
    "\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943]+"
)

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
