"""LoRA adapters, named at the start or loaded at run time. The simulation reads no weights."""

import itertools
from collections.abc import Sequence

from aiohttp import web
from msgspec import Struct

from warmroute_workers.sim.server.body import VllmError, decode


class Adapter(Struct, frozen=True):
    path: str  # vLLM hashes it into every block, but no event shows it
    number: int


class _Change(Struct):
    lora_name: str
    lora_path: str = ""
    load_inplace: bool = False


class Adapters:
    def __init__(self, base_model: str, names: Sequence[str]) -> None:
        self._base_model = base_model
        self._numbers = itertools.count(1)
        self.loaded = {name: Adapter(name, next(self._numbers)) for name in names}

    async def load(self, request: web.Request) -> web.Response:
        change = decode(await request.read(), _Change)
        name, former = change.lora_name, self.loaded.get(change.lora_name)
        if not name or not change.lora_path:
            raise VllmError("Both 'lora_name' and 'lora_path' must be provided.")
        if name == self._base_model:
            raise VllmError(f"The lora adapter '{name}' conflicts with a served base model.")
        if former and not change.load_inplace:
            raise VllmError(f"The lora adapter '{name}' has already been loaded.")
        self.loaded[name] = Adapter(change.lora_path, former.number if former else next(self._numbers))
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(self, request: web.Request) -> web.Response:
        """Its blocks stay cached."""
        name = decode(await request.read(), _Change).lora_name
        if self.loaded.pop(name, None) is None:
            raise VllmError(f"The lora adapter '{name}' cannot be found.", 404)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")
