import click
import pytest
from click.testing import CliRunner

from warmroute.cli.options import load_section, settings_options, to_flags
from warmroute.config import load_settings
from warmroute.errors import SetupError
from warmroute.settings import ModelSettings, RenderSettings, ServerSettings

# A file as the first release reads it. Later releases must go on reading it, so never edit it.
FORMAT_1 = """
format_version = 1
port = 9000
admin-key = "root"
strict = true

[[models]]
model = "org/big"
served_model_name = "big"
worker = ["http://127.0.0.1:1", "http://127.0.0.1:2"]
alias = "claude-*"
default_chat_template_kwargs = { enable-thinking = false }

[[models]]
model = "org/small"
strict = false

[[tenants]]
name = "ci"
keys = ["k1"]
requests_per_minute = 60
"""


@pytest.fixture
def write(tmp_path):
    def write_file(text):
        (tmp_path / "warmroute.toml").write_bytes(text.encode())
        return str(tmp_path / "warmroute.toml")

    return write_file


def parse(section, arguments):
    parsed = []

    @click.command()
    @settings_options(ModelSettings, ServerSettings)
    def command(**flags):
        parsed.append(load_section(section, flags))

    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return parsed[0]


@pytest.mark.parametrize("text", [FORMAT_1, "\ufeff" + FORMAT_1.replace("\n", "\r\n")])
def test_format_1_opens_whole(write, text):
    settings = load_settings({"config": write(text)})
    big, small = settings.models
    assert (settings.server.port, settings.server.admin_key) == (9000, "root")
    assert (big.served_name, big.alias, big.strict, len(big.worker)) == ("big", ["claude-*"], True, 2)
    assert big.default_chat_template_kwargs == {"enable-thinking": False}
    assert (small.served_name, small.strict) == ("org/small", False)
    assert (settings.tenants[0].keys, settings.tenants[0].requests_per_minute) == (["k1"], 60)


def test_a_flag_beats_a_variable_which_beats_the_file(write, monkeypatch):
    path = write('port = 1\nhost = "file"\nprocesses = 3')
    monkeypatch.setenv("WARMROUTE_PORT", "2")
    monkeypatch.setenv("WARMROUTE_HOST", "variable")
    monkeypatch.setenv("WARMROUTE_PROCESSES", "")
    server = parse(ServerSettings, ["--config", path, "--port", "0"])
    assert (server.port, server.host, server.processes) == (0, "variable", 3)


def test_variables_hold_lists_objects_and_switches(monkeypatch):
    monkeypatch.setenv("WARMROUTE_WORKER", "http://a:1, http://b:2")
    monkeypatch.setenv("WARMROUTE_KV_EVENTS", "http://a:1=tcp://a:2,tcp://a:3")
    monkeypatch.setenv("WARMROUTE_DEFAULT_CHAT_TEMPLATE_KWARGS", '{"a": 1}')
    monkeypatch.setenv("WARMROUTE_FAST_ENGINES", "off")
    model = parse(ModelSettings, ["--model", "m"])
    assert model.worker == ["http://a:1", "http://b:2"]
    assert model.kv_events == ["http://a:1=tcp://a:2,tcp://a:3"]
    assert (model.default_chat_template_kwargs, model.fast_engines) == ({"a": 1}, False)


def test_settings_survive_the_trip_through_flags():
    model = ModelSettings(
        model="-m",
        worker=["a", "b"],
        fast_engines=False,
        strict=True,
        default_chat_template_kwargs={"é": [1]},
    )
    assert parse(ModelSettings, to_flags(model, ModelSettings)) == model


def test_a_command_for_one_model_picks_it_from_the_file(write):
    chosen = parse(RenderSettings, ["--config", write(FORMAT_1), "--model", "big"])
    assert (chosen.model, chosen.served_name, chosen.strict) == ("org/big", "big", True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('model = "m"\nwroker = []', "unknown key 'wroker'; did you mean worker?"),
        ('model = "m"\nworkers = ["http://a"]', "goes under the key worker"),
        (
            '[[models]]\nmodel = "m"\nmax_queue_length = "many"',
            r"models\[0\].max_queue_length: Expected `int`",
        ),
        ('model = "m"\nport = 70000', "setting port"),
        ('model = "m"\nformat_version = 2', "format_version is 2"),
        ('model = "m"\n[[tenants]]\nkeys = ["a"]', r"tenants\[0\].name is missing"),
        ('[[models]]\nmodel = "m"\n[[models]]\nmodel = "m"', "two models have the name 'm'"),
        ('worker = ["w"]\n[[models]]\nmodel = "a"\n[[models]]\nmodel = "b"', "worker belongs in each table"),
        ('model = "m"\nfallback = ["n"]', "fallback of m: no model is served as 'n'"),
        (
            'model = "m"\n[[aliases]]\nname = "a"\nweights = {n = 1}',
            "weights of a: no model is served as 'n'",
        ),
        ('model = "m"\n[[aliases]]\nname = "a"\nweights = {m = 0}', "weights of a: all are 0"),
        ('model = "m"\n[[aliases]]\nname = "m"\nweights = {m = 1}', "two models have the name 'm'"),
        ('[[models]]\nupstream = ["u"]', "served_model_name is missing"),
        ('[[models]]\nmodel = "m"\nupstream = ["u"]', "model does not go with upstream"),
        ('[[models]]\nmodel = "m"\nupstream_model = "u"', "upstream_model needs upstream"),
        ("port = 1", "model is missing: give --model"),
        ("port = ", "is not TOML"),
        ('model = "m"\n[[tenants]]\nname = "support team"', "name is 1 to 64 ASCII letters"),
        ('model = "m"\n[[tenants]]\nname = "a"\npriority = "LOW"', "priority: .* high, low, normal"),
        ('model = "m"\nadmin_key = "os.environ/KEY"', 'admin_key: .* {env = "NAME"}'),
        ('model = "m"\n[[tenants]]\nname = "a"\nkeys = ["${KEY}"]', 'keys: .* {env = "NAME"}'),
        ('model = "m"\nredis = "redis://:${PASSWORD}@host"', 'redis: .* {env = "NAME"}'),
        ('model = "m"\napi_key = [{env = "NO_SUCH_VARIABLE"}]', "NO_SUCH_VARIABLE is not set"),
        ('model = "m"\napi_key = {file = "no-such-file"}', "cannot read no-such-file"),
        ('model = "m"\nadmin_key = {env = "A", file = "b"}', "a table here must be"),
    ],
)
def test_a_bad_file_is_refused_with_its_key(write, text, cause):
    with pytest.raises(SetupError, match=cause):
        load_settings({"config": write(text)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_secret_can_come_from_a_variable_or_a_file(write, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("SECRET", "one")
    (tmp_path / "one").write_text("one\r\n", encoding)
    (tmp_path / "two").write_text("two\nthree\n", encoding)
    env, file = '{env = "SECRET"}', f'{{file = "{tmp_path}/one"}}'
    text = f"""
        admin_key = {file}
        named_admin_keys = {{ana = {env}}}
        api_key = [{env}, "plain"]
        database = {env}
        [[models]]
        model = "m"
        worker_api_key = {file}
        [[models]]
        served_model_name = "u"
        upstream = {env}
        upstream_api_key = {env}
        [[tenants]]
        name = "a"
        keys = {{file = "{tmp_path}/two"}}
    """
    loaded = load_settings({"config": write(text)})
    server, [model], [upstream] = loaded.server, loaded.models, loaded.upstreams
    found = [server.admin_key, server.named_admin_keys["ana"], server.database, model.worker_api_key]
    assert {*found, upstream.upstream_api_key, *upstream.upstream} == {"one"}
    assert (server.api_key, loaded.tenants[0].keys) == (["one", "plain"], ["two", "three"])
    monkeypatch.delenv("SECRET")  # a worker that shares the file needs none of the router's secrets
    assert load_section(RenderSettings, {"config": write(text)}).model == "m"
