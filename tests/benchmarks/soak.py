"""Whether the router's memory levels off once its bounded tables are full.

python -m tests.benchmarks.soak

The two simulated workers are instant, and the three caches that have a setting are cut to 2 MiB. The other
tables keep their real bounds. The largest hold 32,768 prompts or 48 MiB, so nearly every request brings a new
system prompt and new text. Tenants come and go, and their responses are stored in SQLite for half a minute.
"""

import asyncio
import random
import tempfile
import time

import aiohttp
import psutil
import uvloop

from tests.support.cluster import Cluster
from tests.support.dialects import DIALECTS, question
from tests.support.models import tiny_model

ROUNDS, CLIENTS, REQUESTS_EACH = 30, 20, 250
TENANTS, NEW_TENANTS_EACH_ROUND = 50, 10
LONGEST_S = 600  # no round starts after this
ROUTER_FLAGS = (
    "--prompt-cache-mib=2",
    "--response-store-mib=2",
    "--conversation-cache-mib=2",
    "--response-ttl-s=30",
    '--price={"input": 1, "output": 1}',
    "--log-level=warning",
)


def new_request(draw):
    [dialect] = draw.choices(DIALECTS, [1 if each == "completions" else 6 for each in DIALECTS])
    path, body = question(dialect, draw.randbytes(150).hex(), stream=True, max_tokens=2)
    system = (draw if draw.random() < 0.9 else random.Random(draw.randrange(20))).randbytes(300).hex()
    if "messages" in body and draw.random() < 0.05:  # long enough for the conversation cache
        opening = {"role": "user", "content": f"{draw.randrange(200)} " + "read the file again " * 400}
        body["messages"][:0] = [opening, {"role": "assistant", "content": "Done."}]
    if dialect == "chat":
        body["messages"].insert(0, {"role": "system", "content": system})
    fields = {"messages": {"system": system}, "responses": {"instructions": system, "store": True}}
    return path, body | fields.get(dialect, {})


async def client(session, url, keys, draw):
    for _ in range(REQUESTS_EACH):
        (path, body), headers = new_request(draw), {"x-api-key": draw.choice(keys)}
        async with session.post(url + path, json=body, headers=headers, raise_for_status=True) as response:
            if draw.random() > 0.15:  # the others hang up
                await response.read()


def renew_tenants(router, keys, first):
    """Afterwards `keys` has a key for each tenant from number `first` on. Earlier tenants are deleted."""
    for number in [number for number in keys if number < first]:
        router.request("DELETE", f"/admin/tenants/t{number}", None, router.admin_headers)
        del keys[number]
    for number in range(first + len(keys), first + TENANTS):
        limits = {"budget": 1e9, "tokens_per_minute": 10**9}
        router.request("PUT", f"/admin/tenants/t{number}", limits, router.admin_headers)
        keys[number] = router.post("/admin/keys", {"tenant": f"t{number}"}, router.admin_headers).json()[
            "key"
        ]


async def drive(router):
    draw, process, end_s = random.Random(1), psutil.Process(router.process.pid), time.monotonic() + LONGEST_S
    keys, sizes_mb = {}, []
    async with aiohttp.ClientSession() as session:
        while len(sizes_mb) < ROUNDS and time.monotonic() < end_s:
            renew_tenants(router, keys, len(sizes_mb) * NEW_TENANTS_EACH_ROUND)
            await asyncio.gather(
                *(client(session, router.url, [*keys.values()], draw) for _ in range(CLIENTS))
            )
            sizes_mb.append(process.memory_info().rss / 1e6)
            print(f"{len(sizes_mb) * CLIENTS * REQUESTS_EACH:,} requests: {sizes_mb[-1]:.1f} MB", flush=True)
    print(f"growth over the last third: {sizes_mb[-1] / sizes_mb[len(sizes_mb) * 2 // 3 - 1] - 1:.1%}")


def main():
    with tempfile.TemporaryDirectory() as folder, Cluster(tiny_model(folder)) as cluster:
        for _ in range(2):
            cluster.add_worker_process("--", "--num-gpu-blocks-override=8192", "--max-model-len=8192")
        database = f"--database={cluster.folder}/accounts.db"
        uvloop.run(drive(cluster.add_router(*ROUTER_FLAGS, database, admin_key="root")))


if __name__ == "__main__":
    main()
