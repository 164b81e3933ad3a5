"""Every setting, declared once. Flags, WARMROUTE_* variables and TOML keys are derived from these fields."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(gt=0)]
Name = Annotated[str, Meta(min_length=1)]
Seconds = Annotated[float, Meta(gt=0)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
TENANT_NAME = r"^[A-Za-z0-9_.-]{1,64}\Z"
TENANT_NAME_RULE = "1 to 64 ASCII letters, digits, dots, dashes and underscores"
PriorityClass = Literal["high", "normal", "low"]


def _doc(description: str) -> Meta:
    return Meta(description=description)


class Price(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """For a million tokens, in the operator's own unit."""

    input: Amount = 0.0
    cached: Amount | None = None  # None: as much as other input
    output: Amount = 0.0


Aliases = Annotated[list[str], _doc("Another name for the model; * is a wildcard.")]
Fallback = Annotated[list[str], _doc("A model to try when this one cannot answer.")]
OpenPort = Annotated[bool, _doc("Listen beyond loopback with no key.")]
Pricing = Annotated[Price | None, _doc("What a million input, cached and output tokens cost, as an object.")]


class RenderSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """How a model's prompts are made. The router and its workers must agree on these."""

    model: Annotated[str, _doc("A hub id, a folder or a .gguf file.")]
    revision: Annotated[
        str | None, _doc("The model's hub revision. A router takes its workers' by default.")
    ] = None
    tokenizer: Annotated[str | None, _doc("Take the tokenizer from another hub id, folder or file.")] = None
    chat_template: Annotated[
        str | None, _doc("A Jinja template: a file, its text, or the name of one of the model's own.")
    ] = None
    served_model_name: Annotated[
        str | None, _doc("The model's name for clients and on workers; by default, MODEL as given.")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], _doc("Template arguments for every request, as a JSON object.")
    ] = {}
    trust_remote_code: Annotated[bool, _doc("Run the checkpoint's own Python renderer.")] = False
    control_tokens_in_content: Annotated[
        Literal["text", "tokens"],
        _doc("What a control string in a message becomes. vLLM and transformers make it a token."),
    ] = "text"
    trust_request_chat_template: Annotated[bool, _doc("Let a request bring its own template.")] = False
    system_messages: Annotated[
        Literal["auto", "keep", "fold"],
        _doc("Whether a system message in mid-conversation keeps its role or joins its neighbour."),
    ] = "auto"
    strict: Annotated[bool, _doc("Refuse broken history rather than repair it.")] = False
    fast_engines: Annotated[bool, _doc("Use faster engines that agree with the reference ones.")] = True
    prompt_cache_mib: Annotated[int, Meta(ge=0), _doc("Memory for reusing ids across turns.")] = 256

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model


class ModelSettings(RenderSettings, kw_only=True, forbid_unknown_fields=True):
    """One model and its workers."""

    worker: Annotated[
        list[str], _doc("A worker's URL. dns+http://NAME:PORT means every address of NAME.")
    ] = []
    kv_events: Annotated[
        list[str], _doc("WORKER_URL=ENDPOINT[,REPLAY_ENDPOINT], for a worker that does not list its own.")
    ] = []
    worker_api_key: Annotated[str | None, _doc("The key that the workers ask for.")] = None
    prefill_worker: Annotated[list[str], _doc("A worker that only computes prompts for the others.")] = []
    prefill_split: Annotated[
        Literal["auto", "always", "never"],
        _doc("When a prompt goes to a prefill worker. auto decides for each request."),
    ] = "auto"
    prefill_ahead: Annotated[
        bool, _doc("In a pause, compute the history as the next user message will rewrite it.")
    ] = True
    alias: Aliases = []
    fallback: Fallback = []
    fallback_after_s: Annotated[
        Seconds | None, _doc("A request that has waited this long, or is expected to, falls back.")
    ] = None
    price: Pricing = None
    stream_interval_ms: Annotated[
        float, Meta(ge=0, le=1000), _doc("How much text one event may gather; 0 is an event for each token.")
    ] = 30.0
    policy: Annotated[
        Literal["warmroute", "round_robin"], _doc("round_robin is a baseline for comparisons.")
    ] = "warmroute"
    max_queue_wait_s: Annotated[Seconds, _doc("The longest that a request waits in the router.")] = 120.0
    max_queue_length: Annotated[Count, _doc("How many requests may wait in the router.")] = 2048
    probe_interval_s: Annotated[Seconds, _doc("Time between health probes of a worker.")] = 1.0
    stall_timeout_s: Annotated[
        Seconds, _doc("How long a busy worker may show no progress, beyond its pending prefill.")
    ] = 30.0


class UpstreamSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """A model behind OpenAI-compatible endpoints, which take text. Given in a [[models]] table only."""

    served_model_name: Annotated[Name, _doc("The model's name for clients.")]
    upstream: Annotated[list[str], Meta(min_length=1), _doc("An endpoint's base URL, with its /v1.")]
    upstream_model: Annotated[Name | None, _doc("Its name there; by default, the served name.")] = None
    upstream_api_key: Annotated[str | None, _doc("The key that the endpoints ask for.")] = None
    alias: Aliases = []
    fallback: Fallback = []
    first_token_timeout_s: Annotated[
        Seconds | None, _doc("Then the next endpoint or the fallback answers; by default, 300 for a stream.")
    ] = None
    price: Pricing = None

    @property
    def served_name(self) -> str:
        return self.served_model_name


class AliasSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """A name that shares conversations out between models. Given in the TOML file only."""

    name: Annotated[Name, _doc("What clients ask for; * is a wildcard.")]
    weights: Annotated[dict[str, Amount], Meta(min_length=1), _doc("Each model's share of conversations.")]
    defaults: Annotated[dict[str, Any], _doc("Values for the fields that a request leaves out.")] = {}


class TenantSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """A holder of API keys. Given in the TOML file, or stored in the database through /admin."""

    name: Annotated[str, Meta(pattern=TENANT_NAME), _doc("Shown in logs and metrics.")]
    keys: Annotated[
        list[Name] | None, _doc("Its API keys, besides stored ones. An empty list shuts it out.")
    ] = None
    models: Annotated[list[str], _doc("The models it may use; * is a wildcard.")] = field(
        default_factory=lambda: ["*"]
    )
    requests_per_minute: Annotated[Count | None, _doc("Its request rate.")] = None
    tokens_per_minute: Annotated[Count | None, _doc("Its rate of prompt and output tokens.")] = None
    max_concurrency: Annotated[Count | None, _doc("How many requests it may have open.")] = None
    priority: Annotated[PriorityClass, _doc("The highest class that its requests can have.")] = "normal"
    cache_group: Annotated[str | None, _doc("Tenants of one group share cached prefixes.")] = None
    budget: Annotated[Amount | None, _doc("What it may spend in a period. It needs a database.")] = None
    budget_period: Annotated[Literal["day", "month"], _doc("The budget's period, in UTC.")] = "month"


class JwtSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """The identity provider whose tokens stand for keys."""

    issuer: Annotated[Name, _doc("The tokens' iss.")]
    jwks_url: Annotated[str, Meta(pattern="^https?://"), _doc("Where its signing keys are.")]
    audience: Annotated[Name, _doc("The aud of tokens that are meant for the router.")]
    tenant_claim: Annotated[Name, _doc("The claim that names the tenant, or lists it.")]
    user_claim: Annotated[Name, _doc("The claim that names the user.")] = "sub"
    admins: Annotated[list[Name], _doc("The users whose tokens stand for the admin key.")] = []


class ServerSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """The router as a whole."""

    host: Annotated[str, _doc("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), _doc("The port to listen on.")] = 8000
    api_key: Annotated[list[Name], _doc("A key that clients may use.")] = []
    admin_key: Annotated[Name | None, _doc("The key for /admin.")] = None
    named_admin_keys: Annotated[
        dict[Name, Name], _doc("More keys for /admin, by the name that the audit trail gives each.")
    ] = {}
    jwt: Annotated[JwtSettings | None, _doc("Accept an identity provider's tokens, as an object.")] = None
    viewer_key: Annotated[Name | None, _doc("A key that reads /admin, and changes nothing.")] = None
    allow_unauthenticated: OpenPort = False
    tls_cert: Annotated[str | None, _doc("Serve HTTPS with this PEM certificate chain.")] = None
    tls_key: Annotated[str | None, _doc("The certificate's private key.")] = None
    redis: Annotated[str | None, _doc("A redis://, rediss:// or unix:// URL that replicas share.")] = None
    database: Annotated[
        str | None, _doc("Keep tenants, keys and usage in this SQLite file or postgresql:// database.")
    ] = None
    cors_origin: Annotated[list[Name], _doc("A web origin whose pages may call the API.")] = []
    private_media: Annotated[
        list[Name], _doc("A private host or network that media URLs may name, or file: for workers' files.")
    ] = []
    capture: Annotated[str | None, _doc("Write a trace with no text to this file, for replay and plan.")] = (
        None
    )
    processes: Annotated[Count, _doc("Router processes behind the one port.")] = 1
    drain_timeout_s: Annotated[Seconds, _doc("How long open requests may take after SIGTERM.")] = 120.0
    keep_alive_interval_s: Annotated[Seconds, _doc("Silence after which a stream gets a keep-alive.")] = 15.0
    client_timeout_s: Annotated[Seconds, _doc("How long a client may stall, sending or reading.")] = 60.0
    max_connections: Annotated[
        Count, _doc("Client connections that one process keeps open; fewer if it has too few descriptors.")
    ] = 16384
    max_body_mib: Annotated[Count, _doc("The largest request body, after decompression.")] = 64
    max_pending_mib: Annotated[Count, _doc("The bodies of all open requests, together.")] = 2048
    conversation_cache_mib: Annotated[
        int, Meta(ge=0), _doc("Memory for recent conversations, so that a turn costs only what is new.")
    ] = 256
    session_store_mib: Annotated[Count, _doc("Memory for the ids and logprobs of open sessions.")] = 1024
    session_idle_s: Annotated[Seconds, _doc("How long a session is kept after its last use.")] = 3600.0
    response_ttl_s: Annotated[
        Seconds | None, _doc("How long a stored response is kept: an hour, or 30 days with a database.")
    ] = None
    response_store_mib: Annotated[Count, _doc("Room for stored responses.")] = 256
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _doc("The least level logged.")] = (
        "info"
    )
    log_format: Annotated[Literal["auto", "text", "json"], _doc("auto is text on a terminal.")] = "auto"
    otlp_endpoint: Annotated[str | None, _doc("Send OpenTelemetry spans to this OTLP/HTTP URL.")] = None


class EngineSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """What runs the model."""

    engine: Annotated[Literal["vllm", "sim"], _doc("Real vLLM, or a simulation of it.")] = "vllm"
    vllm: Annotated[
        str | None, _doc("The vllm command, or its environment's folder. Found or installed.")
    ] = None
    tool_call_parser: Annotated[
        str, _doc("vLLM's parser of tool calls. auto goes by the model; none turns it off.")
    ] = "auto"
    reasoning_parser: Annotated[
        str, _doc("vLLM's parser of reasoning. auto goes by the model; none turns it off.")
    ] = "auto"
    time_scale: Annotated[
        float, Meta(ge=0), _doc("For sim: 1 is an 8B model on an H100, 2 half as fast, 0 instant.")
    ] = 1.0
    cpu_tier_gib: Annotated[
        Annotated[float, Meta(gt=0, le=1e6)] | None,
        _doc("Host memory for KV that leaves the GPU, for each worker."),
    ] = None
    peer_pull: Annotated[bool, _doc("Serve KV to other workers, and pull theirs.")] = False


class WorkerSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """How one worker is reached."""

    host: Annotated[str, _doc("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), _doc("The port to listen on.")] = 8000
    events_port: Annotated[
        Annotated[int, Meta(gt=0, le=65000)] | None,
        _doc(
            "Open KV events, which show prompts and salts to anyone, to the network: on this "
            "port and the next, two for each data-parallel rank. Without it they stay on this machine."
        ),
    ] = None
    worker_api_key: Annotated[str | None, _doc("The key that this worker asks for.")] = None
    allow_unauthenticated: OpenPort = False
    role: Annotated[
        Literal["both", "prefill", "decode"] | None,
        _doc("Which side of a hand-over of KV it can take. By default, neither."),
    ] = None


class UpSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """A fleet on one machine."""

    workers: Annotated[
        Annotated[int, Meta(gt=0, le=256)] | None,
        _doc("How many workers to start. By default two, or one if the GPUs allow no more."),
    ] = None
    prefill_workers: Annotated[
        int, Meta(ge=0, le=256), _doc("How many prefill workers to start as well.")
    ] = 0
    traffic: Annotated[bool, _doc("Send generated agent traffic, to watch on /status.")] = False


class Settings(Struct, kw_only=True):
    server: ServerSettings
    models: list[ModelSettings]
    tenants: list[TenantSettings] = []
    upstreams: list[UpstreamSettings] = []
    aliases: list[AliasSettings] = []
