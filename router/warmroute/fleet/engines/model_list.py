"""/v1/models, which every engine answers alike."""

from pathlib import PurePosixPath

import msgspec

from warmroute.fleet.client.probe import ProbeError, Prober
from warmroute.fleet.engines.info import ServedModel
from warmroute.settings import RenderSettings


class _ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    owned_by: str | None = None


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


async def read_model(prober: Prober, settings: RenderSettings) -> ServedModel:
    cards = (await prober.ask("/v1/models")).decode(_ModelList).data
    bases = [card for card in cards if card.parent is None]
    if not bases:
        raise ProbeError("/v1/models lists no model")
    checkpoint = _last_part(settings.model)
    named = [card for card in bases if card.id == settings.served_name] or [
        card for card in bases if checkpoint in (_last_part(card.id), _last_part(card.root or ""))
    ]
    card = (named or bases)[0]
    return ServedModel(
        name=card.id,
        root=card.root or card.id,
        is_named=bool(named),
        context_tokens=card.max_model_len if (card.max_model_len or 0) > 0 else None,
        adapters={card.id: card.root for card in cards if card.parent is not None},
        owner=card.owned_by,
    )


async def read_adapter_names(prober: Prober) -> set[str]:
    return {card.id for card in (await prober.ask("/v1/models")).decode(_ModelList).data if card.parent}


def _last_part(name: str) -> str:
    return PurePosixPath(name).name.lower()
