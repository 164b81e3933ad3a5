"""Helpers for a message's content, which is a string or a list of text and media parts."""

import re
from typing import Any

import msgspec
import xxhash

from warmroute.prompt.control import map_strings
from warmroute.prompt.model.checkpoint import Checkpoint
from warmroute.request import JsonObject

Content = str | list[JsonObject]

# Claude Code starts its system prompt with this line. It changes on each turn, so no prefix would be cached.
BILLING_HEADER = "x-anthropic-billing-header"
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
_DIGEST_REPEATS = 16  # about as many tokens as a small image, so that it fills whole cache blocks
_LONG_CHARS = 1 << 16
_MEDIUM = re.compile("image|video|audio")
_VISION_KEY = re.compile("vision|visual|image|video|^img_|^vit_")
_AUDIO_KEY = re.compile("audio|speech|whisper|sound")


def accepted_media(checkpoint: Checkpoint) -> frozenset[str]:
    """Which of image, video and audio the model takes, going by its configuration."""
    config = checkpoint.config
    sections = [config, config.get("thinker_config"), config.get("multimodal")]
    keys = [
        key
        for section in sections
        if isinstance(section, dict)
        for key, value in section.items()
        if value is not None
    ]
    hears = any(map(_AUDIO_KEY.search, keys))
    sees = checkpoint.model_type == "kimi_k3" or any(map(_VISION_KEY.search, keys))
    if not (sees or hears):
        sees = any(name.endswith("ForConditionalGeneration") for name in checkpoint.architectures) or any(
            checkpoint.files.path(name) for name in ("preprocessor_config.json", "processor_config.json")
        )
    return frozenset((["image", "video"] if sees else []) + (["audio"] if hears else []))


def text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def text_of_part(part: Any) -> str | None:
    """None for a part that is not text."""
    if isinstance(part, str):
        return part
    key = _TEXT_KEYS.get(part.get("type") or "")
    if key is None:
        return None
    text = part.get(key)
    return text if isinstance(text, str) else ""


def texts_of(message: JsonObject) -> list[str]:
    body = message.get("content")
    return [body] if isinstance(body, str) else [text_of_part(part) or "" for part in body or ()]


def medium_of(part: JsonObject) -> str:
    found = _MEDIUM.search(part.get("type") or " ".join(part))
    return found[0] if found else "file"


def holds_data(medium: Any) -> bool:
    """Whether a field such as `image_url` has data or a URL, and not only options."""
    if isinstance(medium, dict):
        return any(value for key, value in medium.items() if key not in ("detail", "format", "uuid"))
    return bool(medium)


def without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text


def simplest(parts: list[JsonObject], *, join: bool) -> Content:
    """Returns a string for one text part, or with `join` for several, so that both forms render alike.

    A part with a further field, such as `cache_control`, stays a part.
    """
    if (join or len(parts) < 2) and all(part["type"] == "text" and len(part) == 2 for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def as_parts(content: Content) -> list[JsonObject]:
    return [text_part(content)] if isinstance(content, str) else content


def joined(contents: list[Content]) -> Content:
    """Several messages' content as one, with a blank line between their texts."""
    runs: list[JsonObject | list[str]] = []  # a medium, or the texts that become one part
    for body in filter(None, contents):
        for place, part in enumerate(as_parts(body)):
            if part["type"] != "text":
                runs.append(part)
            elif place == 0 and runs and isinstance(runs[-1], list):
                runs[-1].append(part["text"])
            else:
                runs.append([part["text"]])
    return simplest(
        [text_part("\n\n".join(run)) if isinstance(run, list) else run for run in runs], join=False
    )


def media_as_digests(parts: list[JsonObject]) -> list[JsonObject]:
    """Replaces each image or sound by its hash, so that routing can match it. A URL is never fetched."""
    return [part if part["type"] == "text" else text_part(_digest_text(part)) for part in parts]


def _digest_text(medium: JsonObject) -> str:
    # Megabytes of base64 are hashed several times faster than they are written as JSON.
    short = map_strings(
        medium, lambda text: xxhash.xxh3_64_hexdigest(text.encode()) if len(text) > _LONG_CHARS else text
    )
    digest = xxhash.xxh3_64_hexdigest(msgspec.json.encode(short, order="sorted"))
    return f"({digest})" * _DIGEST_REPEATS
