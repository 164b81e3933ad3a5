import threading

import pytest

from warmroute.gateway.http import render_threads as lanes_module
from warmroute.gateway.http.render_threads import UNBOUNDED_BYTES, RenderThreads, opening_of

TURN = bytes(range(256)) * 400


@pytest.fixture
def lane_of(monkeypatch):
    """Where a body is worked on, if the work takes `cpu_s`."""
    lanes = RenderThreads()

    async def run(body, cpu_s=0.0, size_bytes=None):
        monkeypatch.setattr(lanes_module, "_timed", lambda work: (work(), cpu_s))
        thread = await lanes.run(size_bytes or len(body), threading.current_thread, opening_of(body))
        return "loop" if thread is threading.current_thread() else thread.name.removesuffix("_0")

    yield run
    lanes.close()


async def test_a_new_body_gets_the_lane_of_its_size(lane_of):
    assert [await lane_of(body) for body in (b"small", TURN, TURN * 10)] == ["loop", "render", "render-huge"]


async def test_only_a_small_step_from_a_quick_turn_stays_on_the_loop(lane_of):
    assert await lane_of(TURN, cpu_s=0.05) == "render"
    assert await lane_of(TURN + b"a" * 2000) == "render"
    assert await lane_of(TURN + b"a" * 4000) == "loop"
    assert await lane_of(b"another" + TURN) == "render"
    assert await lane_of(TURN + b"a" * 20_000) == "render"
    assert await lane_of(TURN + b"a" * 21_000, cpu_s=0.05) == "loop"
    assert await lane_of(TURN + b"a" * 22_000) == "render"
    assert await lane_of(TURN + b"a" * 22_000, size_bytes=UNBOUNDED_BYTES) == "render-huge"
