"""Model folders for tests: the project's own tiny model, and real vocabularies paired with real templates."""

import functools
import hashlib
import json
import lzma
import os
import shutil
import tempfile
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from tests.support.shared import shared_path

TINY_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2
# As in Qwen3, these markers are added tokens that are not flagged special.
TINY_MARKERS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
TINY_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

TINY_TEMPLATE = """\
{%- if tools %}
{{- '<|im_start|>system\\nCall a tool by writing its name and arguments in <tool_call></tool_call>.' }}
{%- for tool in tools %}{{- '\\n' + (tool | tojson) }}{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
{%- if message.role == 'tool' %}
{{- '<|im_start|>user\\n<tool_response>\\n' + message.content + '\\n</tool_response>' }}
{%- elif message.role == 'assistant' %}
{{- '<|im_start|>assistant\\n' }}
{%- if message.reasoning_content %}
{{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}
{%- endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- (call.function.arguments | tojson) + '}\\n</tool_call>' }}
{%- endfor %}
{%- elif message.role in ('system', 'user') %}
{{- '<|im_start|>' + message.role + '\\n' + message.content }}
{%- else %}
{{- raise_exception('This template has no role ' + message.role) }}
{%- endif %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\\n' }}
{%- if enable_thinking is defined and not enable_thinking %}{{- '<think>\\n\\n</think>\\n\\n' }}{%- endif %}
{%- endif %}
"""
# As in many templates, only the replies after the last user message keep their thoughts.
THOUGHT_DROPPING_TEMPLATE = TINY_TEMPLATE.replace(
    "if message.reasoning_content",
    "if message.reasoning_content and 'user' not in messages[loop.index :] | map(attribute='role')",
)

_WORDS = """
the of and to in is it that for on with as be at by this have from or not are was we you can will one all
if else return def class import self none true false function type object string number name arguments
parameters properties description required system user assistant tool call result file line test error
hello world hi yes no what how why when where please thanks weather city time answer question think step
router worker cache token prompt block model request reply turn word text long short first last next new
quick brown fox jumps over lazy dog read write run say tell me about more again
"""
_OTHER_TOKENS = ("\n\n", "  ", "    ", ".\n", ".\n\n", ":\n", '":', '",', ' "', '{"', ' {"', " <", "<|", "|>")


def tiny_model(folder, *, template=TINY_TEMPLATE, words=(), config=(), tokenizer_config=(), files=()):
    """Write a small byte-level ChatML model and return its folder.

    `template=None` leaves the template out. `words` become further tokens, which gives another vocabulary.
    `config` and `tokenizer_config` override keys of those files; `files` maps more names to text or JSON.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    definition, size = _tiny_tokenizer(tuple(words))
    contents = {
        "tokenizer.json": definition,
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": size,
            "max_position_embeddings": 131072,
            "eos_token_id": 2,
            **dict(config),
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            **dict(tokenizer_config),
        },
        "chat_template.jinja": template,
        **dict(files),
    }
    for name, content in contents.items():
        if content is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


@functools.cache
def _tiny_tokenizer(extra_words):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = [*TINY_SPECIAL_TOKENS, *TINY_MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocab = {token: index for index, token in enumerate(alphabet)}
    merges = []
    spellings = [form for word in (*_WORDS.split(), *extra_words) for form in (word, " " + word)]
    for spelling in (*_OTHER_TOKENS, *spellings):
        [(word, _)] = to_bytes.pre_tokenize_str(spelling)
        # New merges rank last, so they finish this word and leave the earlier ones as they were.
        joined, *pieces = (token.value for token in models.BPE(vocab, merges).tokenize(word))
        for piece in pieces:
            if (joined, piece) not in merges:
                merges.append((joined, piece))
            joined += piece
            vocab.setdefault(joined, len(vocab))
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    split = pre_tokenizers.Split(Regex(TINY_PATTERN), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in TINY_SPECIAL_TOKENS])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in TINY_MARKERS])
    return tokenizer.to_str(), tokenizer.get_vocab_size()


def shared_file(relative):
    """A file of the shared vocabularies, such as "gguf/made-qwen3.gguf", unpacked if it is compressed."""
    source = shared_path("render/vocab") / relative
    if source.exists():
        return source
    target = _cache_folder() / "files" / relative
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f"{target.name}.{os.getpid()}")
        partial.write_bytes(lzma.decompress(shared_path(f"render/vocab/{relative}.xz").read_bytes()))
        partial.replace(target)
    return target


def shared_model(vocab_name, template_name=None):
    """A folder with a shared vocabulary and template. All tests share it, so copy it before changing it.

    Without a template name it has the template of the vocabulary's tokenizer_config.json, if any.
    "kimi" is Kimi-K3 and "kimi-k2" is Kimi-K2.6.
    """
    folder = _cache_folder() / "models" / f"{vocab_name}+{template_name or 'own'}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=folder.parent))
    sources, config = _SHARED_MODELS[vocab_name]
    for name, source in sources.items():
        (partial / name).symlink_to(shared_file(source))
    (partial / "config.json").write_text(json.dumps({"max_position_embeddings": 131072, **config}))
    if vocab_name == "qwen3.6":  # its rank file comes with no control tokens
        names = {248044 + index: {"content": name} for index, name in enumerate(TINY_SPECIAL_TOKENS)}
        (partial / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": names}))
    if template_name:
        shutil.copy(shared_path(f"render/templates/{template_name}.jinja"), partial / "chat_template.jinja")
    try:
        partial.rename(folder)
    except OSError:  # another test process was quicker
        shutil.rmtree(partial)
    return folder


def _cache_folder():
    """Named after this file's text, so that a change here never meets folders made before it."""
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    return Path(tempfile.gettempdir()) / f"warmroute-test-models-{os.getuid()}-{digest}"


def _json_files(name):
    return {file: f"{name}/{file}" for file in ("tokenizer.json", "tokenizer_config.json")}


def _kimi_files(config_name):
    return {"tiktoken.model": "kimi/tiktoken.model", "tokenizer_config.json": f"kimi/{config_name}"}


_SHARED_MODELS = {
    "qwen3": (_json_files("qwen3"), {"model_type": "qwen3", "eos_token_id": 151645}),
    "smollm2": (_json_files("smollm2"), {"model_type": "llama", "eos_token_id": 2}),
    "llama-3": (_json_files("llama-3"), {"model_type": "llama", "eos_token_id": [128001, 128009]}),
    "gemma-3": (_json_files("gemma-3"), {"model_type": "gemma3_text", "eos_token_id": [1, 106]}),
    "mistral-7b": (_json_files("mistral-7b"), {"model_type": "mistral", "eos_token_id": 2}),
    "deepseek-v3": (_json_files("deepseek-v3"), {"model_type": "deepseek_v3", "eos_token_id": 1}),
    # These two name no model type, which would select a renderer in code over the template under test.
    "deepseek-v4": (_json_files("deepseek-v4"), {"eos_token_id": 1}),
    "gpt-oss": (_json_files("gpt-oss"), {"eos_token_id": 200002}),
    "kimi": (
        _kimi_files("k3-tokenizer_config.reconstructed.json"),
        {"model_type": "kimi_k3", "eos_token_id": 163586, "text_config": {"vocab_size": 163840}},
    ),
    "kimi-k2": (
        _kimi_files("k2.6-tokenizer_config.json"),
        {"model_type": "kimi_k25", "eos_token_id": 163586},
    ),
    "tekken": ({"tekken.json": "tekken/tekken_240911.json"}, {"model_type": "mistral", "eos_token_id": 2}),
    "llama-4": ({"tokenizer.model": "llama-4/tokenizer.model"}, {"model_type": "llama4"}),
    "qwen-ranks": ({"qwen.tiktoken": "qwen3/qwen.tiktoken"}, {"model_type": "qwen"}),
    "qwen3.6": ({"qwen3_6.tiktoken": "qwen3.6/qwen3_6.tiktoken"}, {"model_type": "qwen3_5"}),
}
