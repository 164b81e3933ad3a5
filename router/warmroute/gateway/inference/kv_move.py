"""Getting a prompt's KV from another worker: a peer that has it cached, or a prefill worker.

A move only saves time. Whatever goes wrong with it, the lease's own worker computes the prompt.
"""

import asyncio
import time

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.engines.worker_request import HandOver, PrefillLeg, Pull, WorkerRequest
from warmroute.fleet.worker import Worker
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.rendered import RenderedRequest
from warmroute.gateway.record import Failure
from warmroute.reply import WorkerUsage
from warmroute.routing.lease import Lease, Plan

# A prefill worker is given up after `_LATE_FACTOR` times its expected time, plus `_LATE_S`.
_LATE_FACTOR, _LATE_S = 4, 10.0


class KvMove:
    def __init__(self, ctx: RequestContext, prepared: RenderedRequest, lease: Lease, plan: Plan) -> None:
        self.has_reached_worker = False
        self._ctx = ctx
        self._pool = prepared.pool
        self._prompt = prepared.prompts[0]
        self._lease = lease
        self._plan = plan
        self._source = prepared.pool.fleet.workers.get(plan.source.worker)

    async def begin(self, outgoing: WorkerRequest) -> Pull | HandOver | None:
        """Where the leased worker is to get the KV from. None if the move is given up."""
        source, plan = self._source, self._plan
        self._ctx.note_move("split" if plan.prefill else "pull", plan.source.worker)
        move: Pull | HandOver | None = None
        if source is not None:
            move = (
                await self._prefill(source, outgoing)
                if plan.prefill
                else source.pull_source(plan.source.rank)
            )
        if move is None:
            self.drop()
        return move

    def drop(self) -> None:
        self._pool.drop_move(self._lease)
        self._ctx.note_placement(self._lease, self._prompt)
        self._ctx.note_failed_move()

    def conclude(self, usage: WorkerUsage) -> None:
        """Notes a pull that found nothing. It gives no error, so only the cached tokens show that."""
        own_tokens = self._lease.predicted_cached_tokens - self._plan.moved_tokens
        if (
            self._plan.prefill is None
            and usage.cached_tokens is not None
            and usage.cached_tokens <= own_tokens
        ):
            self._ctx.note_failed_move()

    async def _prefill(self, source: Worker, main_request: WorkerRequest) -> HandOver | None:
        target = self._plan.source
        outgoing = msgspec.structs.replace(
            main_request, model_name=source.model_name, request_id=f"{main_request.request_id}-prefill"
        )
        outgoing.rank, outgoing.kv_move = target.rank, PrefillLeg()
        # Until a speed is learnt nothing counts as late, and the watchdog alone ends a hung worker.
        is_timed = target.learnt_prefill_tokens_per_s is not None
        timeout_s = _LATE_FACTOR * target.backlog_s(time.monotonic()) + _LATE_S if is_timed else None
        exchange = self._pool.exchange(source, 1, None)
        try:
            async with asyncio.timeout(timeout_s):
                usage = await exchange.run_and_judge(source.engine.write(outgoing), outgoing.prompt)
        except TimeoutError:
            self._ctx.record.failures.append(
                Failure(source.url, FailureKind.BUSY.value, "was late with the prompt")
            )
            return None
        except WorkerError as error:
            self._ctx.record.failures.append(Failure(source.url, error.kind.value, error.reason))
            return None
        except RequestError:  # if the request is at fault, its own worker will say so
            return None
        except asyncio.CancelledError:
            self.has_reached_worker = exchange.was_sent
            raise
        self._pool.prefilled(self._lease, usage.cached_tokens)
        return source.engine.read_hand_over(outgoing, exchange.body)
