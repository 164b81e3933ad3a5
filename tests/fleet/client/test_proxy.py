import pytest

from warmroute.errors import SetupError
from warmroute.fleet.client.address import parse_address
from warmroute.fleet.client.proxy import proxy_for


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_proxied"),
    [
        ("", "https://api.example.com/v1", True),
        ("", "http://api.example.com/v1", False),
        ("*", "https://api.example.com", False),
        ("other.org, .Example.com", "https://api.example.com", False),
        ("example.com", "https://notexample.com", True),
        ("example.com:8443", "https://example.com", True),
        ("example.com:8443", "https://example.com:8443", False),
        ("10.0.0.0/8", "https://10.1.2.3", False),
        ("10.0.0.0/8,::1", "https://[::1]", False),
    ],
)
def test_the_environment_chooses_the_proxy(monkeypatch, no_proxy, url, is_proxied):
    monkeypatch.setattr("os.environ", {"HTTPS_PROXY": "proxy:3128", "no_proxy": no_proxy})
    assert proxy_for(parse_address(url)) == ("http://proxy:3128" if is_proxied else None)


def test_a_proxy_that_cannot_be_used_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr("os.environ", {"HTTPS_PROXY": "socks5://proxy:1080"})
    with pytest.raises(SetupError, match="HTTPS_PROXY"):
        proxy_for(parse_address("https://example.com"))
