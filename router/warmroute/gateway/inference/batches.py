"""Sends the inputs of an embedding request to workers in batches, since each call and lease has its cost."""

from array import array

from warmroute.request import Prompt, PromptMode

# A batch is about one step of an engine, so that a long list still spreads over the workers.
_MOST_INPUTS, _MOST_TOKENS = 128, 8192


def in_batches(prompts: list[Prompt]) -> list[Prompt]:
    """Each result stands for some consecutive prompts."""
    batches: list[list[Prompt]] = [[]]
    token_count = 0
    for prompt in prompts:
        token_count += len(prompt.ids)
        if batches[-1] and (len(batches[-1]) == _MOST_INPUTS or token_count > _MOST_TOKENS):
            batches.append([])
            token_count = len(prompt.ids)
        batches[-1].append(prompt)
    return [batch[0] if len(batch) == 1 else _joined(batch) for batch in batches]


def _joined(batch: list[Prompt]) -> Prompt:
    return Prompt(
        mode=PromptMode.IDS,
        ids=array("I", b"".join([prompt.ids for prompt in batch])),
        ids_json=b"[%b]" % b",".join([prompt.serialized_ids() for prompt in batch]),
        is_batch=True,
    )
