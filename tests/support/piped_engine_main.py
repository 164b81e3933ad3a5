"""The other end of piped_engine.py. It runs in vLLM's environment, and answers pickled calls on a socket."""

import itertools
import json
import sys
from multiprocessing.connection import Connection

import msgspec
from null_executor import add_request, engine_core

_numbers = itertools.count()


class Calls:
    def start(self, arguments):
        events = {"enable_kv_cache_events": True, "endpoint": f"inproc://unread-{next(_numbers)}"}
        self._core = engine_core([*arguments, f"--kv-events-config={json.dumps(events)}"])
        self._batches = []
        self._core.scheduler.kv_event_publisher.publish = self._batches.append
        return self._core.vllm_config.cache_config.kv_cache_size_tokens

    def run(self, prompt_ids, reply_ids):
        request = add_request(self._core, str(next(_numbers)), prompt_ids, len(reply_ids), list(reply_ids))
        outputs = []
        while not request.is_finished():
            outputs += [each for client in self._core.step()[0].values() for each in client.outputs]
        payloads = list(map(msgspec.msgpack.encode, self._batches))
        self._batches.clear()
        return outputs[0].prefill_stats.num_cached_tokens, payloads

    def reset(self):
        assert self._core.reset_prefix_cache()


if __name__ == "__main__":
    connection, calls = Connection(int(sys.argv[1])), Calls()
    while call := connection.recv():
        name, *arguments = call
        connection.send(getattr(calls, name)(*arguments))
