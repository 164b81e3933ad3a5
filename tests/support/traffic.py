"""Clients that go on asking while a test changes things."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def steady_traffic(router, model):
    """Fails unless every request is answered."""
    is_over = threading.Event()

    def keep_asking():
        statuses = []
        while len(statuses) < 5000 and not is_over.wait(0.02):
            body = {"model": model, "prompt": str(len(statuses)), "max_tokens": 2}
            statuses.append(router.post("/v1/completions", body).status)
        return statuses

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(keep_asking)
        try:
            yield
        finally:
            is_over.set()
    assert set(asking.result()) == {200}
