"""Decoding in pieces, against decoding in one call."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api.streams import refusal
from warmroute.api import body, json_size, json_strings
from warmroute.api.body import MAX_DEPTH, decode_body
from warmroute.api.json_pieces import decode_in_pieces
from warmroute.errors import Fault, RequestError

_STRINGS = st.text('a,[]{}:"\\é', max_size=6).map(json.dumps)
_KEYS = st.sampled_from(['"a"', '"b"', '",{"'])  # so that they repeat
_TEXTS = st.recursive(
    _STRINGS | st.sampled_from(["0", "1.0", "null", " true "]),
    lambda inner: (
        st.lists(inner).map(lambda values: f"[{','.join(values)}]")
        | st.lists(st.tuples(_KEYS, inner).map(":".join)).map(lambda members: f"{{{', '.join(members)}}}")
    ),
    max_leaves=30,
)


def outcome(decode, *arguments):
    try:
        return msgspec.json.encode(decode(*arguments))  # so that the order of keys counts
    except ValueError:
        return None


@settings(max_examples=300)
@given(_TEXTS, st.integers(2, 20), st.integers(0, 200), st.sampled_from(["", *',:[]{}"\\']))
def test_sound_and_broken_texts_decode_as_in_one_call(text, piece_bytes, place, damage):
    place %= len(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "PIECE_BYTES", piece_bytes)
        for each in (text, text[:place] + damage + text[place:], text[:place] + damage + text[place + 1 :]):
            raw = each.encode()
            assert outcome(lambda each: decode_in_pieces(each, MAX_DEPTH)[0], raw) == outcome(
                msgspec.json.decode, raw
            )


@settings(max_examples=300)
@given(
    st.lists(st.text('a,"\\\né€🙂', max_size=40), min_size=3, max_size=3),
    st.booleans(),
    st.integers(13, 30),
    st.integers(0, 400),
    st.sampled_from([b"", b'"', b"\\", b"\xff", rb"\ud83e", b"\n"]),
)
def test_long_strings_decode_as_in_one_call(texts, escapes, piece_bytes, place, damage):
    sound = json.dumps({texts[0]: [1, {"a": texts[1]}], "b": texts[2]}, ensure_ascii=escapes).encode()
    place %= len(sound)
    with pytest.MonkeyPatch.context() as patch:
        for module in (json_size, json_strings):
            patch.setattr(module, "PIECE_BYTES", piece_bytes)
        for module in (body, json_strings):
            patch.setattr(module, "LONG_BYTES", 10)
        for raw in (sound, sound[:place] + damage + sound[place:]):
            assert outcome(lambda each: body.decode_checked(each)[0], raw) == outcome(
                msgspec.json.decode, raw
            )


def test_only_a_string_with_wide_characters_has_a_limit_of_its_own():
    def said(chars, last):
        return b'{"a":"%b%b"}' % (b"a" * (chars - 1), last.encode())

    assert len(decode_body(said(16 << 20, "🙂"))[0]["a"]) == 16 << 20
    assert decode_body(said(17 << 20, r"\ud83e"))[0]["a"][-2:] == "a\ufffd"
    with pytest.raises(RequestError, match="16777216 characters") as caught:
        decode_body(said((16 << 20) + 1, "🙂"))
    assert caught.value.fault is Fault.TOO_LARGE


def test_a_big_body_keeps_its_repairs_and_its_exact_limit_on_nesting():
    def nested(depth, last=b"0"):
        return b'{"a":%b%b%b%b}' % (b"[" * (depth - 1), b"123456789," * 110_000, last, b"]" * (depth - 1))

    assert decode_body(nested(MAX_DEPTH))[0] == json.loads(nested(MAX_DEPTH))
    assert decode_body(nested(2, rb'"\ud83e"'))[0]["a"][-2:] == [123456789, "\ufffd"]
    assert "nested more than" in refusal(decode_body, nested(MAX_DEPTH + 1))
    assert "between bytes" in refusal(decode_body, nested(2, b"x"))
