"""Asks the workers which model and which commit they run, where the settings do not say."""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from warmroute.errors import SetupError
from warmroute.fleet.client.probe import ProbeError, Prober, one_line
from warmroute.fleet.discovery.roster import Entry, Roster
from warmroute.fleet.engines.detect import read_info
from warmroute.fleet.engines.info import WorkerInfo
from warmroute.fleet.fleet import Fleet
from warmroute.fleet.worker import WorkerState
from warmroute.prompt.model.files import is_hub_id
from warmroute.prompt.renderer import Renderer, load_renderer
from warmroute.settings import ModelSettings

_log = logging.getLogger(__name__)

_TIMEOUT_S = 5.0  # for a worker's answer
_RETRY_S = 1.0
_COMMIT = re.compile("[0-9a-f]{40}")
# An offline vLLM names its model by the folder in the hub's cache.
_SNAPSHOT = re.compile(rf".*/models--([\w.-]+)/snapshots/({_COMMIT.pattern})/?")


class ModelLearner:
    """Fills in `model` and `served_model_name`. It runs an event loop of its own."""

    def __init__(self, *, waits: bool) -> None:
        self.waits = waits  # for a first worker to answer
        self._last_answers: dict[str, list[WorkerInfo]] = {}  # by URL, for a reload while workers are down

    def __call__(self, settings: ModelSettings) -> ModelSettings:
        last_text = None
        while True:
            infos, failures = asyncio.run(_ask_workers(settings))
            infos = infos or [info for url in settings.worker for info in self._last_answers.get(url, ())]
            if infos:
                self._last_answers |= dict.fromkeys(settings.worker, infos)
                return _with_model(settings, infos)
            text = f"no worker says which model it runs, and --model is not given: {'; '.join(failures[:3])}"
            if not self.waits:
                raise SetupError(text)
            if text != last_text:
                _log.warning("waiting, since %s", text)
            last_text = text
            time.sleep(_RETRY_S)


def load_workers_renderer(settings: ModelSettings) -> Renderer:
    """The newest commit may render otherwise than the one on which the workers started, weeks ago."""
    if _follows_workers(settings):
        infos, _ = asyncio.run(_ask_workers(settings))
        if commit := _commonest_commit(settings, infos):
            _log.info("%s: taking commit %s, which its workers run", settings.served_name, commit)
            try:
                return load_renderer(replace(settings, revision=commit))
            except SetupError as error:  # verification will show whether the other commit fits
                _log.warning("%s: trying the newest commit instead, since %s", settings.served_name, error)
    return load_renderer(settings)


def commit_to_follow(settings: ModelSettings, renderer: Renderer, fleet: Fleet) -> str | None:
    """The commit that the workers run, if it is not the renderer's and none of them can serve."""
    if fleet.ready or not _follows_workers(settings):
        return None
    misfits = [
        each.info for each in fleet.workers.values() if each.state is WorkerState.MISMATCH and each.info
    ]
    commit = _commonest_commit(settings, misfits)
    return None if commit == renderer.checkpoint.files.commit else commit


def _follows_workers(settings: ModelSettings) -> bool:
    """Whether the workers decide which commit of the model the router reads."""
    return settings.revision is None and is_hub_id(settings.model)


def _commonest_commit(settings: ModelSettings, infos: Iterable[WorkerInfo]) -> str | None:
    """Of the workers that run this model and tell its commit."""
    commits: Counter[str] = Counter()
    for info in infos:
        model, commit = _origin(info)
        if commit and model.lower() == settings.model.lower():
            commits[commit] += 1
    return max(sorted(commits), key=commits.__getitem__, default=None)  # every replica breaks a tie alike


def _with_model(settings: ModelSettings, infos: list[WorkerInfo]) -> ModelSettings:
    models = sorted({_origin(info)[0] for info in infos})
    if len(models) > 1:
        raise SetupError(f"the workers run different models: {one_line(', '.join(models))}. Give --model")
    model, name = models[0], infos[0].model.name
    if not (is_hub_id(model) or Path(model).exists()):
        if not ("/" in name and is_hub_id(name)):
            raise SetupError(
                f"the workers run {one_line(model)}, which is not on this machine. "
                "Give --model with its hub id, or with a copy of its tokenizer files"
            )
        model = name  # a copy that is served under its hub id; verification shows whether the files agree
    return replace(settings, model=model, served_model_name=settings.served_model_name or name)


def _origin(info: WorkerInfo) -> tuple[str, str | None]:
    """The hub id or path from which a worker has its model, and the commit if it tells."""
    if snapshot := _SNAPSHOT.fullmatch(info.model.root):
        return snapshot[1].replace("--", "/"), snapshot[2]
    commit = info.add_on.commit if info.add_on else None
    return info.model.root, commit if commit and _COMMIT.fullmatch(commit) else None


async def _ask_workers(settings: ModelSettings) -> tuple[list[WorkerInfo], list[str]]:
    """The answers, and why there are no more."""
    roster = Roster(settings)
    await roster.resolve_once()
    answers = await asyncio.gather(*(_ask(entry, settings) for entry in roster.members().values()))
    failures = [each for each in answers if isinstance(each, str)]
    failures += [f"{name} has no address" for name in roster.unresolved_names()]
    return [each for each in answers if isinstance(each, WorkerInfo)], failures or ["no pod is ready"]


async def _ask(entry: Entry, settings: ModelSettings) -> WorkerInfo | str:
    prober = Prober(entry.address, entry.address.authorization(settings.worker_api_key))
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return await read_info(prober, settings, entry.events)
    except (ProbeError, TimeoutError) as error:
        return f"{entry.address.url}: {str(error) or 'it did not answer in time'}"
    finally:
        prober.close()
