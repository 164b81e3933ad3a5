"""Model families for which vLLM ignores any template and has a renderer in code."""

import logging
import re
from pathlib import Path

from msgspec.structs import replace

from warmroute.errors import SetupError
from warmroute.prompt.encoding.encoder import PromptEncoder
from warmroute.prompt.jinja.probes import HARMONY_EFFORTS
from warmroute.prompt.messages.chat import TemplateTraits
from warmroute.prompt.model.checkpoint import Checkpoint
from warmroute.prompt.renderers.base import Format
from warmroute.prompt.renderers.outline import OutlineFormat
from warmroute.request import JsonObject

_log = logging.getLogger(__name__)
_BOTH_SWITCHES = ("enable_thinking", "thinking")
_TRAITS = {
    "harmony": TemplateTraits(
        inline_roles=frozenset({"system"}), arguments="string", efforts=HARMONY_EFFORTS
    ),
    "mistral": TemplateTraits(
        no_user_after=frozenset({"tool"}),
        arguments="string",
        short_call_ids=True,
        efforts=("none", "high"),
        user_first=True,
        results_before=frozenset({"user", "assistant"}),
    ),
    "deepseek": TemplateTraits(efforts=("none", "low", "high", "max"), thinking_switches=_BOTH_SWITCHES),
    "inkling": TemplateTraits(),
}
_REVISIONS = {"harmony": 1, "mistral": 2, "deepseek": 1, "inkling": 1}
_FIRST_MISTRAL_WITH_TEXT_BESIDE_CALLS = 7
_FIRST_MISTRAL_WITH_EFFORT = 15
_MISTRAL_FILES = ("tekken.json", *(f"tokenizer.model.v{version}" for version in ("7m1", 7, 3, 2, 1)))


def family_of(checkpoint: Checkpoint) -> str | None:
    names = [
        name.lower().replace("_", "") for name in (checkpoint.model_type or "", *checkpoint.architectures)
    ]
    if checkpoint.model_type == "gpt_oss":
        return "harmony"
    if any(name.startswith(("deepseekv32", "deepseekv4")) for name in names):
        return "deepseek"
    if any(name.startswith("inkling") for name in names):
        return "inkling"
    # vLLM looks for Mistral's own weights, which always come with params.json.
    is_plain = checkpoint.templates and not checkpoint.tokenizer_files.path("params.json")
    return "mistral" if not is_plain and _mistral_file(checkpoint) else None


def load_format(family: str, checkpoint: Checkpoint, encoder: PromptEncoder, defaults: JsonObject) -> Format:
    """Uses the model maker's library if there is one and it is installed. Otherwise the workers render."""
    format_ = None
    try:
        format_ = _library_format(family, checkpoint, encoder, defaults)
    except ImportError:
        _log.warning(
            "Workers will render this model's prompts. To render them here, install warmroute[%s].", family
        )
    except SetupError as error:
        _log.warning("Workers will render this model's prompts: %s.", error)
    format_ = format_ or OutlineFormat(encoder)
    # These decide `render_version`, which must not depend on whether the library is installed.
    format_.name, format_.revision = family, _REVISIONS[family]
    format_.traits = _mistral_traits(_mistral_version(checkpoint)) if family == "mistral" else _TRAITS[family]
    return format_


def _library_format(
    family: str, checkpoint: Checkpoint, encoder: PromptEncoder, defaults: JsonObject
) -> Format | None:
    if family == "harmony":
        from warmroute.prompt.renderers.harmony import HarmonyFormat

        return HarmonyFormat(checkpoint.vocabulary, encoder, defaults)
    if family == "mistral" and (file := _mistral_file(checkpoint)):
        from warmroute.prompt.renderers.mistral import MistralFormat

        return MistralFormat(file, encoder)
    return None


def _mistral_traits(version: int) -> TemplateTraits:
    # The library merges a reply into the calls after it, and then refuses the text beside them.
    traits = replace(_TRAITS["mistral"], separates_calls=version < _FIRST_MISTRAL_WITH_TEXT_BESIDE_CALLS)
    if version < _FIRST_MISTRAL_WITH_EFFORT:
        return traits
    # It thinks only at "high", which is not the nearest level to "minimal".
    return replace(traits, effort_words={"minimal": "high"}, effort_when_on="high")


def _mistral_version(checkpoint: Checkpoint) -> int:
    """Reads the tokenizer's version without the library, which may not be installed."""
    file = _mistral_file(checkpoint)
    text = b"" if file is None else file.read_bytes() if file.suffix == ".json" else file.name.encode()
    found = re.search(rb'(?:"version":\s*"|tokenizer\.model\.)v(\d+)', text)
    return int(found[1]) if found else 0


def _mistral_file(checkpoint: Checkpoint) -> Path | None:
    files = checkpoint.tokenizer_files
    return next(filter(None, map(files.path, (*_MISTRAL_FILES, *files.names("tekken*.json")))), None)
