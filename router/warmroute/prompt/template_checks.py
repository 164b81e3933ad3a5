"""Finds signs that a template belongs to another model. It would still render, as it does in transformers."""

from collections.abc import Iterator

from warmroute.errors import RequestError
from warmroute.prompt.control import MARKUP
from warmroute.prompt.jinja.probes import SAMPLE_TOOL
from warmroute.prompt.messages.chat import Chat
from warmroute.prompt.model.checkpoint import Checkpoint
from warmroute.prompt.renderers.templated import TemplatedFormat

_TURNS = [
    {"role": "user", "content": "Alpha"},
    {"role": "assistant", "content": "Bravo"},
    {"role": "user", "content": "Charlie"},
]
_MAX_SHOWN = 5


def find_misfits(
    format_: TemplatedFormat, checkpoint: Checkpoint, given_names: frozenset[str]
) -> Iterator[str]:
    """Yields a warning for each sign. `given_names` are the template variables that the operator sets."""
    vocabulary = checkpoint.vocabulary
    unnamed = ({"bos_token", "eos_token"} & format_.template.variables) - given_names
    for name in sorted(unnamed - checkpoint.special_tokens.keys()):
        yield f"its template writes {name}, which tokenizer_config.json does not name, so prompts lack it"
    try:
        text = format_.text(Chat(messages=_TURNS, tools=[SAMPLE_TOOL]))
        closed = format_.text(Chat(messages=_TURNS[:2], add_generation_prompt=False))
    except RequestError:
        return
    if unknown := sorted(set(MARKUP.findall(text)) - vocabulary.added_tokens.keys()):
        yield (
            f"its template writes {', '.join(unknown[:_MAX_SHOWN])}, for which the vocabulary has no "
            "token: it may be another model's template, and content can imitate that markup"
        )
    # GLM ends a reply with the next turn's marker, and gpt-oss ends the last one differently.
    ending = text.partition("Bravo")[2].partition("Charlie")[0]
    ending_ids = vocabulary.encode(ending + closed.partition("Bravo")[2])
    if ending and checkpoint.stop_ids and set(checkpoint.stop_ids).isdisjoint(ending_ids):
        yield (
            f"its template ends a reply with {ending[:40]!r}, which holds no stop id, so replies may run on; "
            "generation_config.json should list that token (for a GGUF, in the folder that --tokenizer names)"
        )
