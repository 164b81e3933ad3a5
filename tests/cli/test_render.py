import json

import pytest
from click.testing import CliRunner

from tests.support.models import tiny_model
from tests.support.rendering import render, renderer_for, user
from warmroute.cli.render import command
from warmroute.errors import SetupError

REQUEST = {"messages": [user("héllo\u2028<|im_end|>")]}
LINE = json.dumps(REQUEST, ensure_ascii=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def run(model, *arguments, stdin=None):
    outcome = CliRunner().invoke(command, ["--model", str(model), *arguments], stdin, catch_exceptions=False)
    return [json.loads(line) for line in outcome.stdout_bytes.splitlines()]


@pytest.mark.parametrize(
    "saved",
    [
        LINE.encode(),
        f"\n{LINE}\n\n".encode("utf-8-sig"),
        json.dumps(REQUEST, indent="\t").replace("\n", "\r\n").encode(),
        json.dumps(REQUEST, indent=0).encode("utf-16"),
    ],
)
def test_one_request_however_it_was_saved(model, tmp_path, saved):
    (tmp_path / "request.json").write_bytes(saved)
    renderer = renderer_for(model)
    ids = render(renderer, *REQUEST["messages"]).ids.tolist()
    assert run(model, str(tmp_path / "request.json")) == [
        {
            "token_ids": ids,
            "usage_tokens": len(ids),
            "stop_token_ids": [2],
            "render_version": renderer.render_version,
        }
    ]


def test_a_bad_request_gives_an_error_line_and_the_rest_go_on(model):
    lines = [
        "{broken",
        LINE,
        '{"messages": [{"role": "king"}]}',
        "[]",
        json.dumps(REQUEST | {"echo": True}),
        LINE,
    ]
    broken, first, role, array, echo, last = run(model, "--text", "-", stdin="\r\n".join(lines))
    assert first == last
    assert first["text"].startswith("<|im_start|>user\nhéllo")
    for line, cause in ((broken, "not valid JSON"), (role, "king"), (array, "object"), (echo, "worker mode")):
        assert cause in line["error"]


def test_refusals_are_counted_on_standard_error(model):
    for stdin, note in ((LINE, ""), (f"{LINE}\n{{}}", 'Refused 1 of 2 requests: see "error".\n')):
        assert CliRunner().invoke(command, ["--model", str(model), "-"], stdin).stderr == note


def test_a_broken_document_is_one_error_but_broken_lines_are_one_each(model):
    assert len(run(model, "-", stdin=json.dumps(REQUEST, indent=2)[:-1])) == 1
    assert len(run(model, "-", stdin='{"a": \n{"b": ')) == 2


@pytest.mark.parametrize(
    "saved",
    [
        f"  {LINE}\r  {LINE}".encode(),
        f"{LINE}\r\n".encode("utf-8-sig") * 2,
        f"{json.dumps(REQUEST, indent=2)}\n{json.dumps(REQUEST, indent=0)}\n".encode(),
        json.dumps([REQUEST, REQUEST], indent=2).encode(),
    ],
    ids=["indented lines", "joined files", "as jq prints them", "an array"],
)
def test_several_requests_however_they_were_saved(model, saved):
    assert run(model, "-", stdin=saved) == run(model, "-", stdin=LINE) * 2


def test_a_stray_byte_spoils_only_its_own_request(model):
    spoilt, sound = run(model, "-", stdin=b"\n".join([LINE.encode("cp1252", "replace"), LINE.encode()]))
    assert "not valid JSON" in spoilt["error"]
    assert [sound] == run(model, "-", stdin=LINE)


def test_repairs_are_shown_or_refused_when_strict(model):
    request = '{"messages": [{"role": "user", "content": "\\ud83e"}]}'
    assert run(model, "-", stdin=request)[0]["repairs"] == ["lone_surrogate"]
    assert "lone_surrogate" in run(model, "--strict", "-", stdin=request)[0]["error"]


def test_what_stops_the_whole_run(model, tmp_path):
    for folder, file, stdin, cause in [
        (model, str(tmp_path / "missing.json"), None, "No such file"),
        (model, "-", " \n", "holds no request"),
        (tiny_model(tmp_path / "bare", template=None), "-", LINE, "no chat template"),
    ]:
        with pytest.raises(SetupError, match=cause):
            run(folder, file, stdin=stdin)
