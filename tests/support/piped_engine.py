"""The newest vLLM's scheduler and cache manager, one request at a time and with no HTTP in between."""

import contextlib
import multiprocessing
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.newest_vllm import model_arguments, python_command

_MAIN = Path(__file__).with_name("piped_engine_main.py")


class PipedEngine:
    def __init__(self, connection, folder):
        self._connection, self._folder = connection, folder

    def start(self, layout, *, blocks, context_tokens, max_step_tokens=8192):
        """Replaces the engine with an empty one. Returns the `kv_cache_size_tokens` that vLLM states."""
        model = Path(tempfile.mkdtemp(dir=self._folder))
        arguments = model_arguments(model, layout, blocks=blocks, context_tokens=context_tokens)
        arguments += [f"--max-num-batched-tokens={max_step_tokens}", "--max-num-seqs=16"]
        return self._call("start", arguments)

    def run(self, prompt_ids, reply_ids=(300,)):
        """Returns the request's `cached_tokens`, and each step's KV events as vLLM would publish them."""
        return self._call("run", prompt_ids, reply_ids)

    def reset(self):
        """Empties the cache. The event that says so comes with the next request's."""
        self._call("reset")

    def _call(self, *call):
        self._connection.send(call)
        return self._connection.recv()


@contextlib.contextmanager
def piped_engine():
    """One process serves any number of layouts, since importing vLLM takes most of a start."""
    ours, theirs = multiprocessing.Pipe()
    # -P keeps this folder off the path, where modules such as redis.py would hide vLLM's libraries.
    command = [python_command(), "-P", _MAIN, str(theirs.fileno())]
    variables = os.environ | {"VLLM_LOGGING_LEVEL": "ERROR"}
    with (
        tempfile.TemporaryDirectory(prefix="piped-engine-") as folder,
        subprocess.Popen(command, pass_fds=[theirs.fileno()], env=variables) as process,
    ):
        theirs.close()
        try:
            yield PipedEngine(ours, folder)
        finally:
            process.kill()
