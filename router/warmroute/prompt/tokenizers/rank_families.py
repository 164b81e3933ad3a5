"""What a tiktoken rank file does not say about itself: its split pattern and its control tokens."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from warmroute.errors import SetupError
from warmroute.prompt.model.vocabulary import AddedToken, UnknownFormatError
from warmroute.prompt.tokenizers import patterns

# The control tokens of Tekken files from before the format listed them.
TEKKEN_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


class RankFamily(msgspec.Struct, frozen=True):
    pattern: str
    nfc: bool = False
    cuts_long_text: bool = False
    bos: str = ""  # what add_special_tokens puts first
    endings: tuple[str, ...] = ()  # what ends a reply; the first is the eos_token
    controls: Mapping[str, int] = {}  # the ones that the makers' code names, for a folder that declares none
    reserved_slots: int = 0  # ids after the ranks that are control tokens even without a name

    def added_tokens(
        self, path: Path, rank_count: int, declared: Mapping[str, AddedToken]
    ) -> dict[str, AddedToken]:
        # tiktoken knows none of the flags that change how a token is found.
        added = {text: AddedToken(token.id, token.special) for text, token in declared.items()}
        added = added or {text: AddedToken(id_, special=True) for text, id_ in self.controls.items()}
        if not added:
            raise UnknownFormatError(
                f"{path} needs added_tokens_decoder in tokenizer_config.json for its control tokens"
            )
        for text, token in added.items():
            if token.id < rank_count:
                raise SetupError(f"tokenizer_config.json gives {text!r} the id {token.id}, a rank of {path}")
        named_ids = {token.id for token in added.values()}
        unnamed_ids = (
            id_ for id_ in range(rank_count, rank_count + self.reserved_slots) if id_ not in named_ids
        )
        return added | {f"<|reserved_token_{id_}|>": AddedToken(id_, special=True) for id_ in unnamed_ids}


def _numbered(first_id: int, *names: str) -> dict[str, int]:
    return {f"<|{name}|>": first_id + offset for offset, name in enumerate(names)}


def _llama(pattern: str, controls: Mapping[str, int], *turn_endings: str) -> RankFamily:
    endings = (*turn_endings, "<|end_of_text|>")
    return RankFamily(
        pattern, cuts_long_text=True, bos="<|begin_of_text|>", endings=endings, controls=controls
    )


_KIMI = RankFamily(patterns.KIMI, cuts_long_text=True, reserved_slots=256)
_QWEN_ENDINGS = ("<|im_end|>", "<|endoftext|>")
_QWEN = RankFamily(patterns.QWEN2, nfc=True, endings=_QWEN_ENDINGS)
_QWEN1_CONTROLS = _numbered(151643, "endoftext", "im_start", "im_end", *(f"extra_{n}" for n in range(205)))
_LLAMA3_CONTROLS = (
    _numbered(128000, "begin_of_text", "end_of_text")
    | _numbered(128004, "finetune_right_pad_id")
    | _numbered(128006, "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag")
)
_LLAMA4_CONTROLS = (
    _numbered(200000, "begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix")
    | _numbered(200005, "header_start", "header_end", "eom", "eot", "step")
    | _numbered(200016, "python_start", "python_end", "finetune_right_pad")
)

# Keyed by the first digits of the ranks' hash, since several model makers use the same file names.
_FAMILIES = {
    "332b46072e5cac33": _KIMI,
    "22f34fd1831c4608": _QWEN,
    "3f2f67966f4866b3": RankFamily(patterns.QWEN35, nfc=True, endings=_QWEN_ENDINGS),
    "a246376e6c75c4c1": _llama(patterns.LLAMA3, _LLAMA3_CONTROLS, "<|eot_id|>", "<|eom_id|>"),
    "d3f134c1fe4e207a": _llama(patterns.O200K, _LLAMA4_CONTROLS, "<|eot|>", "<|eom|>"),
}


def identify_family(path: Path, ranks_digest: str, model_type: str | None) -> RankFamily:
    family = _FAMILIES.get(ranks_digest[:16])
    if family is _QWEN and model_type in ("qwen", None):
        # Later generations keep the ranks, but give the ids after them other meanings.
        return msgspec.structs.replace(family, controls=_QWEN1_CONTROLS)
    if family is not None:
        return family
    if model_type in ("kimi_k2", "kimi_k25", "kimi_k3", "kimi_linear", "kimi_vl"):
        return _KIMI
    raise UnknownFormatError(
        f"{path} is a rank file whose split pattern is not known (Kimi, Qwen, Llama 3 and Llama 4 are); "
        "name a tokenizer.json of it with --tokenizer"
    )
