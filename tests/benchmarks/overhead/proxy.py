"""The floor for a Python router: passes bytes to the next worker in turn. Arguments: PORT WORKER_URL..."""

import itertools
import sys

import aiohttp
import uvloop
from aiohttp import web


async def application(worker_urls):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    turns = itertools.cycle(worker_urls)

    async def relay(request):
        url, headers = next(turns) + request.path, {"Content-Type": "application/json"}
        async with session.request(request.method, url, data=await request.read(), headers=headers) as reply:
            if reply.content_type != "text/event-stream":
                return web.Response(status=reply.status, body=await reply.read(), headers=headers)
            response = web.StreamResponse(headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                await response.write(piece)
            return response

    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", relay)
    return app


if __name__ == "__main__":
    port, *urls = sys.argv[1:]
    web.run_app(
        application(urls), host="127.0.0.1", port=int(port), access_log=None, loop=uvloop.new_event_loop()
    )
