import pytest

from tests.api.streams import refusal
from warmroute.api.body import MAX_DEPTH, decode_body


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_encodings_that_editors_save(encoding):
    assert decode_body('{"a":\r\n "é🧪"}'.encode(encoding)) == ({"a": "é🧪"}, [])


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (rb'{"a": "done \ud83e"}', {"a": "done \ufffd"}),
        (rb'{"a": "\uddea \ud83e\uddea \ud83e\n"}', {"a": "\ufffd 🧪 \ufffd\n"}),
        (rb'{"\ud83e": "\\ud83e"}', {"\ufffd": "\\ud83e"}),
        (b'{"a": "\xed\xa0\xbe"}', {"a": "\ufffd"}),
    ],
)
def test_lone_surrogates_are_replaced_and_counted(raw, expected):
    assert decode_body(raw) == (expected, ["lone_surrogate"])


@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b"{",
        b'{"a": NaN}',
        b'{"a": 1e999}',
        b'{"a": "\xff"}',
        b'{"a": 1} x',
        b'{"a": %b}' % (b"9" * 5000),
    ],
)
def test_malformed_json_is_refused(raw):
    assert "not valid JSON" in refusal(decode_body, raw)


@pytest.mark.parametrize("raw", [b"[]", b"null", b'"text"'])
def test_the_body_must_be_an_object(raw):
    assert "must be a JSON object" in refusal(decode_body, raw)


@pytest.mark.parametrize(("opener", "closer"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_nesting_is_limited_exactly(opener, closer):
    def nested(depth):
        return b'{"a":' + opener * (depth - 1) + b"1" + closer * (depth - 1) + b"}"

    assert decode_body(nested(MAX_DEPTH))[0]["a"]
    for depth in (MAX_DEPTH + 1, 100_000):
        assert "nested more than 128" in refusal(decode_body, nested(depth))


def test_brackets_in_text_are_not_nesting():
    assert decode_body(b'{"a": "%b"}' % (b"[" * 1000))[0] == {"a": "[" * 1000}
