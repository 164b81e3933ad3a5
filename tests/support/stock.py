"""A stand-in for stock vLLM, as far as probes see it. It shares no code with the router or the simulator."""

import asyncio
import json
import time

import jinja2
from aiohttp import web
from tokenizers import Tokenizer


class StockWorker:
    """`overrides` maps a path to a handler, a status or a JSON body that answers in its place."""

    def __init__(self, folder, *, name="tiny", host="127.0.0.1", port=0, key=None, overrides=(), ranks=1):
        self.name, self.root, self.host, self.port, self.key = name, name, host, port, key
        self.overrides = dict(overrides)
        self.honours_ids = self.takes_tools = True
        self.adapters = []
        self.block_size, self.context = 32, 4096
        self.loads = [{"running": 0, "waiting": 0, "generated": 0} for _ in range(ranks)]
        self.hung_ranks = set()
        self.seen = []  # (path, headers, body)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._folder = folder
        self._runner = None

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    def count(self, path):
        return sum(seen[0] == path for seen in self.seen)

    async def start(self):
        self.started_at = time.time()
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()

    async def _answer(self, request):
        body = await request.json() if request.method == "POST" else None
        self.seen.append((request.path, request.headers, body))
        if self.key and request.path.startswith("/v1") and request.headers.get("Authorization") != self.key:
            return web.json_response({"error": f"refused {request.headers.get('Authorization')}"}, status=401)
        answer = self.overrides.get(request.path)
        if callable(answer):
            answer = await answer()
        if answer is None:
            route = getattr(self, "_route" + request.path.replace("/", "_"), None)
            answer = await route(request, body) if route else 404
        if isinstance(answer, int):
            return web.json_response({"error": {"message": f"status {answer}"}}, status=answer)
        return web.Response(text=answer) if isinstance(answer, str) else web.json_response(answer)

    async def _route_health(self, request, body):
        return ""

    async def _route_v1_models(self, request, body):
        base = {"id": self.name, "root": self.root, "parent": None, "max_model_len": self.context}
        return {"data": [base, *({"id": name, "parent": self.name} for name in self.adapters)]}

    async def _route_metrics(self, request, body):
        names = {
            "running": "num_requests_running",
            "waiting": "num_requests_waiting",
            "generated": "generation_tokens_total",
        }
        lines = [f"process_start_time_seconds {self.started_at}"]
        for key, name in names.items():
            lines += [f'vllm:{name}{{engine="{rank}"}} {load[key]}' for rank, load in enumerate(self.loads)]
        blocks = 100 * len(self.loads)
        lines.append(f'vllm:cache_config_info{{block_size="{self.block_size}",num_gpu_blocks="{blocks}"}} 1')
        return "\n".join(lines)

    async def _route_tokenize(self, request, body):
        return {"tokens": self._render(body) if "messages" in body else self._encode(body["prompt"])}

    async def _route_detokenize(self, request, body):
        return {"prompt": self.tokenizer.decode(body["tokens"], skip_special_tokens=False)}

    async def _route_v1_chat_completions(self, request, body):
        if body.get("tools") and not self.takes_tools:
            return 400
        ids = body.get("kv_transfer_params", {}).get("prompt_token_ids") if self.honours_ids else None
        return await self._generate(request, ids or self._render(body))

    async def _route_v1_completions(self, request, body):
        reply = await self._generate(request, body["prompt"])
        return {"usage": reply["usage"]}

    async def _generate(self, request, ids):
        while int(request.headers.get("X-data-parallel-rank", 0)) in self.hung_ranks:
            await asyncio.sleep(0.01)
        usage = {"prompt_tokens": len(ids), "prompt_tokens_details": {"cached_tokens": 0}}
        return {"prompt_token_ids": ids, "usage": usage}

    def _encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _render(self, body):
        environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        messages = json.loads(json.dumps(body["messages"]))
        for call in (call for message in messages for call in message.get("tool_calls", [])):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        text = environment.from_string((self._folder / "chat_template.jinja").read_text()).render(
            messages=messages,
            tools=body.get("tools"),
            add_generation_prompt=body.get("add_generation_prompt", True),
            **body.get("chat_template_kwargs", {}),
        )
        return self._encode(text)
