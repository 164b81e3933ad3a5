"""ask_router.py ACTION [ADDRESS]: what roll.sh asks of a router, inside that router's container.

drain    ends when the worker at ADDRESS has no open request
undrain  forgets the drain, which would otherwise hold for the next container at that address
admit    ends when the router has verified that worker, and fails if it gets no traffic
fits     ends when the router has verified all workers, and fails if none gets traffic
ready    ends when the router is ready

None waits longer than two minutes.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from http.client import HTTPConnection
from typing import Any

_WAIT_S = 120


def call(path: str, body: dict[str, str] | None = None) -> Any:
    connection = HTTPConnection("127.0.0.1", 8000, timeout=_WAIT_S)
    headers = {"x-api-key": os.environ["WARMROUTE_ADMIN_KEY"].strip(), "content-type": "application/json"}
    connection.request("POST" if body else "GET", f"/admin/{path}", body and json.dumps(body), headers)
    response = connection.getresponse()
    if response.status != 200:
        sys.exit(f"/admin/{path}: {response.read().decode()}")
    return json.load(response)


def wait_until(is_done: Callable[[], object]) -> bool:
    end_s = time.monotonic() + _WAIT_S
    while not is_done():
        if time.monotonic() > end_s:
            return False
        time.sleep(0.5)
    return True


def main(action: str, address: str = "") -> bool:
    def workers() -> list[dict[str, Any]]:
        return [row for row in call("workers") if not address or f"//{address}:" in row["url"]]

    def states() -> set[str]:
        return {row["state"] for row in workers() if address or row["role"] != "prefill"}

    def change(kind: str) -> None:
        for row in workers():
            call(f"workers/{kind}", {"url": row["url"], "model": row["model"]})

    if action == "drain":
        change("drain")
        wait_until(lambda: not any(row["inflight"] for row in workers()))
        return True
    if action == "undrain":
        change("undrain")
        return True
    if action == "admit":
        wait_until(workers)
        change("undrain")
        is_well = wait_until(lambda: states() & {"ready", "mismatch"}) and "ready" in states()
    elif action == "fits":
        is_well = wait_until(lambda: states() and "starting" not in states()) and "ready" in states()
    else:
        is_well = wait_until(lambda: call("status")["ready"])
    if not is_well:
        for row in workers():
            print(f"{row['url']} is {row['state']}: {row['reason']}", file=sys.stderr)
        if database := call("status").get("database"):
            print(f"The database: {database['problem'] or 'no problem'}", file=sys.stderr)
    return is_well


sys.exit(not main(*sys.argv[1:]))
