import json
import threading

import pytest
from aiohttp.test_utils import make_mocked_request

from tests.support.models import tiny_model
from warmroute.api.anthropic import messages
from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers.bodies import decode
from warmroute.gateway.handlers.counting import count_tokens
from warmroute.gateway.process.ipc import ProcessGroup
from warmroute.gateway.state import Gateway, load_renderers
from warmroute.settings import AliasSettings, ModelSettings, ServerSettings, Settings


@pytest.mark.parametrize(("name", "is_on_loop"), [("plain", True), ("coded", False), ("to-coded", False)])
async def test_only_requests_for_a_model_that_runs_its_own_code_count_as_slow(tmp_path, name, is_on_loop):
    folder = str(tiny_model(tmp_path))
    settings = Settings(
        server=ServerSettings(),
        models=[ModelSettings(model=folder, served_model_name=each) for each in ("plain", "coded")],
        aliases=[AliasSettings(name="to-coded", weights={"coded": 1})],
    )
    renderers, threads = load_renderers(settings, set()), set()
    renderers["coded"].runs_model_code = True
    for renderer in renderers.values():

        def render(*arguments, render=renderer.render, **options):
            threads.add(threading.current_thread())
            return render(*arguments, **options)

        renderer.render = render
    gateway = Gateway(settings, lambda: settings, ProcessGroup())
    await gateway.start(renderers)
    try:
        ctx = RequestContext(make_mocked_request("POST", "/"), "/", "")
        ctx.note_tenant(gateway.access.tenant(ctx.http.headers))
        raw = json.dumps({"model": name, "messages": [{"role": "user", "content": "Hi"}]}).encode()
        body = await decode(gateway, ctx, None, raw)
        assert await count_tokens(gateway, ctx, lambda: messages.parse_count(body.fields)) > 0
    finally:
        await gateway.close()
    assert (threading.current_thread() in threads, ctx.may_be_slow) == (is_on_loop, not is_on_loop)
