import pytest

from warmroute.cli.key_files import read_keys
from warmroute.errors import SetupError

DIGEST = "ab" * 32
CLEAN = f"sha256,name,budget,tokens_per_minute\n{DIGEST},Zoë,12.5,6000\n"


@pytest.mark.parametrize(
    "raw",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", ";;\r").encode(),
        f'\n SHA256 , Name,Budget,Tokens per minute\n\n{DIGEST}, "Zoë",12.50,6000.0\n,,,'.encode(),
    ],
)
def test_a_file_is_read_however_it_was_saved(raw):
    key = {"sha256": DIGEST, "name": "Zoë", "budget": 12.5, "tokens_per_minute": 6000, "tenant": "red"}
    assert read_keys(raw, "red") == [key]


def test_a_spreadsheets_count_of_days_is_not_taken_for_seconds():
    keys = read_keys(f"sha256,expires_at\n{DIGEST},47514\n{DIGEST},1896048000".encode(), "red")
    assert [key["expires_at"] for key in keys] == ["47514", 1896048000]  # the router refuses that text


def test_bare_digests_need_no_header():
    assert read_keys(f"{DIGEST}\n".encode(), "red") == [{"sha256": DIGEST, "tenant": "red"}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no key"),
        ("sk-secret\n", "Line 1: the header"),
        (CLEAN.replace("budget", "max_budget"), "Line 1: the header"),
        (CLEAN.replace(DIGEST, "sk-secret"), "Line 2: sha256"),
        (CLEAN.replace("12.5", '"12,5"'), "Line 2: budget"),
        (CLEAN.replace("6000", "6.000"), "Line 2: tokens_per_minute"),
        (CLEAN.replace("12.5", "12,5"), "Line 2: a cell"),
        (CLEAN.replace(",6000", ""), "Line 2: it has fewer"),
    ],
)
def test_what_could_be_misread_is_refused_without_quoting_it(text, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        read_keys(text.encode(), "red")
    assert "secret" not in str(refusal.value)
