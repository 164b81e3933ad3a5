"""OpenTelemetry spans: one for each request, with a child for each of its stages."""

from warmroute.errors import SetupError
from warmroute.gateway.context import RequestContext

try:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise SetupError("otlp_endpoint needs the otel extra: pip install '.[otel]'") from None

_TRACES_PATH = "/v1/traces"


class Tracer:
    def __init__(self, endpoint: str) -> None:
        endpoint = endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
        self._provider = TracerProvider(resource=Resource.create({"service.name": "warmroute"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=5)))
        self._tracer = self._provider.get_tracer("warmroute")
        self._propagator = TraceContextTextMapPropagator()
        self._spans: dict[RequestContext, trace.Span] = {}

    def begin(self, ctx: RequestContext) -> None:
        """From here on, workers are told that our span is their parent."""
        span = self._tracer.start_span(
            f"{ctx.http.method} {ctx.record.route}",
            self._propagator.extract(ctx.trace_headers),
            trace.SpanKind.SERVER,
            start_time=_nanoseconds(ctx, 0),
        )
        self._propagator.inject(ctx.trace_headers, trace.set_span_in_context(span))
        self._spans[ctx] = span

    def end(self, ctx: RequestContext) -> None:
        span, record = self._spans.pop(ctx), ctx.record
        attributes: dict[str, str | int | None] = {
            "http.route": record.route,
            "http.response.status_code": record.status,
            "gen_ai.request.model": record.model,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.output_tokens": record.completion_tokens,
            "warmroute.request_id": record.id,
            "warmroute.outcome": record.outcome,
            "warmroute.worker": record.worker,
            "warmroute.cached_tokens": record.cached_tokens,
            "warmroute.predicted_cached_tokens": record.predicted_cached_tokens,
        }
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if record.outcome not in ("ok", "hung_up"):
            span.set_status(trace.StatusCode.ERROR, record.outcome)
        if ctx.placed_s is not None and record.queue_s is not None:
            queued_s, answered_s = ctx.placed_s - record.queue_s, record.first_token_s or record.duration_s
            for name, start_s, end_s in (
                ("prepare", 0.0, queued_s),
                ("queue", queued_s, ctx.placed_s),
                ("prefill", ctx.placed_s, answered_s),
                ("decode", answered_s, record.duration_s),
            ):
                parent = trace.set_span_in_context(span)
                stage = self._tracer.start_span(name, parent, start_time=_nanoseconds(ctx, start_s))
                stage.end(_nanoseconds(ctx, end_s))
        span.end(_nanoseconds(ctx, record.duration_s))

    def close(self) -> None:
        self._provider.shutdown()


def _nanoseconds(ctx: RequestContext, after_s: float) -> int:
    return int((ctx.record.started_unix_s + after_s) * 1e9)
