import pytest

from warmroute.errors import SetupError
from warmroute.fleet.client.address import EventSource, parse_address, parse_event_source
from warmroute.fleet.discovery.roster import check_workers
from warmroute.settings import ModelSettings


@pytest.mark.parametrize(
    ("given", "base_url"),
    [
        ("http://gpu1:8000", "http://gpu1:8000"),
        ("http://GPU1:8000/", "http://gpu1:8000"),
        ("http://gpu1:8000/v1/", "http://gpu1:8000"),
        ("https://gpu1/vllm/v1", "https://gpu1:443/vllm"),
        ("http://[::1]:8000", "http://[::1]:8000"),
        ("dns+http://workers:8000", "dns+http://workers:8000"),
    ],
)
def test_a_url_is_shown_as_given_and_compared_in_one_spelling(given, base_url):
    address = parse_address(given)
    assert (address.url, address.base_url) == (given, base_url)


@pytest.mark.parametrize(
    "given",
    ["", "gpu1:8000", "ftp://gpu1", "http://", "http://a:0", "http://a:99999", "http://a:b", "http://[::1",
     "http://a b", "http://a\r\nx: y", "http://a/?q=1", "http://é", "http://a..b"],
)  # fmt: skip
def test_a_bad_url_is_refused(given):
    with pytest.raises(SetupError, match=r"^worker: .* is not a URL"):
        parse_address(given)


def test_credentials_become_a_header_and_are_never_shown():
    address = parse_address("http://ops:p%40ss@gpu1:8000")
    assert address.authorization("other") == "Basic b3BzOnBAc3M="
    assert address.url == "http://gpu1:8000"
    assert "b3Bz" not in repr(address)


@pytest.mark.parametrize("given", ["ops:secret@gpu1", "ftp://ops:secret@gpu1", "http://ops:1/secret@gpu1"])
def test_a_refusal_leaves_credentials_out(given):
    with pytest.raises(SetupError) as caught:
        parse_address(given)
    assert "secret" not in str(caught.value)


def test_an_address_of_a_name_keeps_the_name_for_tls():
    address = parse_address("dns+https://workers:8443").at("fd00::7")
    assert (address.url, address.host_header) == ("https://[fd00::7]:8443", "workers:8443")


@pytest.mark.parametrize("wildcard", ["*", "0.0.0.0", "[::]"])
def test_wildcard_hosts_become_the_workers_and_ranks_add_to_ports(wildcard):
    source = parse_event_source(f"tcp://{wildcard}:5557,tcp://events:5600")
    seen = source.seen_from(parse_address("http://gpu1:8000"), 2)
    assert seen == EventSource("tcp://gpu1:5559", "tcp://events:5602")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_events": ["tcp://a:1"]}, "WORKER_URL=ENDPOINT"),
        ({"kv_events": ["http://b:1=tcp://a:1"]}, "not one of the workers"),
        ({"kv_events": ["http://a:1=a:5557"]}, "tcp://HOST:PORT"),
        ({"kv_events": ["http://a:1=tcp://a:0"]}, "tcp://HOST:PORT"),
        ({"worker_api_key": "key\n"}, "worker_api_key"),
    ],
)
def test_bad_settings_name_their_key(changes, message):
    with pytest.raises(SetupError, match=message):
        check_workers(ModelSettings(model="m", worker=["http://a:1"], **changes))
