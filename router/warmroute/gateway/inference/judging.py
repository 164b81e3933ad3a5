"""Sending one request to one worker, and judging the worker by what comes back."""

from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.engines.worker_request import WorkerCall
from warmroute.fleet.exchange import Exchange
from warmroute.fleet.worker import Worker
from warmroute.reply import WorkerUsage
from warmroute.request import Prompt, PromptMode


async def run_judged(worker: Worker, exchange: Exchange, call: WorkerCall, prompt: Prompt) -> WorkerUsage:
    try:
        usage = await exchange.run(call.path, call.headers, call.body)
        if prompt.mode is PromptMode.IDS and usage.prompt_tokens != len(prompt.ids):
            reason = f"executed {usage.prompt_tokens} prompt tokens where it was sent {len(prompt.ids)}"
            raise WorkerError(FailureKind.WRONG_PROMPT, reason)
    except WorkerError as error:
        error.judgement = worker.judgement_count
        if error.kind in (FailureKind.OTHER_VERSION, FailureKind.WRONG_PROMPT):
            worker.note_mismatch(f"it {error.reason}")
        elif not exchange.was_aborted:
            worker.note_failure(error.reason)
        raise
    worker.note_success()
    return usage


def note_served_elsewhere(worker: Worker | None, failure: WorkerError) -> None:
    """Another worker has answered, so the failure was this one's own and not the request's."""
    if worker and failure.kind in (FailureKind.BROKEN, FailureKind.UNREACHABLE):
        worker.note_served_elsewhere(failure.judgement)
