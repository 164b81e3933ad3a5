"""Clients that go on asking while a test changes things."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def steady_traffic(router, model):
    """Fails unless every request is answered. There is one before the block and one after, however short."""
    is_over, statuses = threading.Event(), []

    def ask():
        body = {"model": model, "prompt": str(len(statuses)), "max_tokens": 2}
        statuses.append(router.post("/v1/completions", body).status)

    def keep_asking():
        while len(statuses) < 5000 and not is_over.wait(0.02):
            ask()
        ask()

    ask()
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(keep_asking)
        try:
            yield
        finally:
            is_over.set()
    asking.result()
    assert set(statuses) == {200}, statuses
