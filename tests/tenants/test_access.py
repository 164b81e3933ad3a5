import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from multidict import CIMultiDict

from warmroute.errors import Fault, RequestError, SetupError
from warmroute.settings import ServerSettings, Settings, TenantSettings
from warmroute.tenants.access import Access, check_exposure


def settings(*tenants, **server):
    return Settings(server=ServerSettings(**server), models=[], tenants=list(tenants))


def declared(name, **fields):
    return TenantSettings(name=name, keys=[f"{name}-key"], **fields)


def tenant_of(access, key):
    return access.tenant(CIMultiDict({"x-api-key": key}))


def fault_of(check, headers):
    with pytest.raises(RequestError) as refusal:
        check(CIMultiDict(headers))
    return refusal.value.fault


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": "Bearer red-key"},
        {"Authorization": "bearer   red-key "},
        {"x-api-key": "red-key"},
        {"Authorization": "Bearer meant-for-anthropic", "X-API-Key": "red-key"},
        {"Authorization": "Bearer red-key", "X-API-Key": "meant-for-anthropic"},
    ],
)
def test_a_key_is_found_in_either_header(headers):
    assert Access(settings(declared("red"), declared("blue"))).tenant(CIMultiDict(headers)).name == "red"


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Authorization": "Bearer "},
        {"Authorization": "red-key"},
        {"Authorization": "Basic red-key"},
        {"x-api-key": "red-ke"},
        {"x-api-key": "red-key2"},
        {"x-api-key": "root"},
        {"x-api-key": "clé\udcff"},
    ],
)
def test_anything_else_is_refused(headers):
    access = Access(settings(declared("red"), admin_key="root"))
    assert fault_of(access.tenant, headers) is Fault.UNAUTHENTICATED


def test_plain_keys_are_one_tenant():
    access = Access(settings(api_key=["one", "two"]))
    assert tenant_of(access, "one").name == tenant_of(access, "two").name == "default"


def test_a_tenant_uses_only_its_models():
    red = tenant_of(Access(settings(declared("red", models=["Qwen/*", "tiny[v2]"]))), "red-key")
    allowed = [red.may_use(model) for model in ("Qwen/Qwen3-8B", "tiny[v2]", "qwen/x", "other")]
    assert allowed == [True, True, False, False]


@pytest.mark.parametrize(
    ("key", "classes"),
    [("high-key", [0, 0, 0, 2]), ("low-key", [2, 2, 2, 2]), ("plain", [1, 1, 1, 2])],
)
def test_a_key_holder_can_lower_its_priority_but_not_raise_it(key, classes):
    tenants = declared("high", priority="high"), declared("low", priority="low")
    tenant = tenant_of(Access(settings(*tenants, api_key=["plain"])), key)
    assert [tenant.priority_for(requested) for requested in (None, 0, -5, 5)] == classes


def test_without_keys_a_request_chooses_its_priority():
    anyone = tenant_of(Access(settings()), "ignored")
    assert [anyone.priority_for(requested) for requested in (-5, None, 5)] == [0, 1, 2]


def salted_tenants():
    tenants = declared("red"), declared("a", cache_group="red"), declared("b", cache_group="red")
    access = Access(settings(*tenants, api_key=["plain"]))
    return [tenant_of(access, key) for key in ("red-key", "a-key", "b-key", "plain")]


def test_only_a_cache_group_shares_a_salt():
    red, a, b, plain = salted_tenants()
    assert a.salt(None) == b.salt(None) != red.salt(None)
    assert plain.salt(None) not in (None, red.salt(None))
    anyone = tenant_of(Access(settings()), "ignored")
    assert (anyone.salt(None), anyone.salt(""), anyone.salt("mine")) == (None, None, "mine")


def test_a_salt_is_the_same_on_every_replica_and_release():
    assert (
        salted_tenants()[0].salt(None)
        == "warmroute1-2ded03a6a74cc512e7454ff5c8801a318c167619b5f6a8bdec6c20d817fd27cb"
    )


def test_no_client_salt_reaches_another_tenants_cache():
    red, a, _, plain = salted_tenants()
    taken = {red.salt(None), red.salt("x")}
    attempts = [*taken, "tenant:red", '["tenant:red", null]', 'tenant:red", "x', "x"]
    assert not taken & {other.salt(attempt) for other in (a, plain) for attempt in attempts}


@given(st.text(min_size=1) | st.sampled_from(["a/b", "a@b", "a\\b", "a\0b", "x" * 129]))
def test_every_salt_is_one_that_vllm_takes(client_salt):
    for tenant in salted_tenants():
        assert re.fullmatch(r"[^@/\\\0]{1,128}", tenant.salt(client_salt))
        assert tenant.salt(client_salt) not in (tenant.salt(None), tenant.salt(client_salt + "x"))


def test_only_the_admin_key_opens_admin():
    access = Access(settings(api_key=["client"], admin_key="root" * 4, host="0.0.0.0"))
    access.check_admin(CIMultiDict({"Authorization": "Bearer " + "root" * 4, "Host": "gateway.example"}))
    access.check_admin(CIMultiDict({"x-api-key": "root" * 4}))
    assert fault_of(access.check_admin, {"x-api-key": "client"}) is Fault.UNAUTHENTICATED
    assert fault_of(access.check_admin, {"Host": "localhost"}) is Fault.UNAUTHENTICATED


@pytest.mark.parametrize("server", [{"api_key": ["k"]}, {"host": "0.0.0.0", "allow_unauthenticated": True}])
def test_admin_is_off_when_it_would_need_a_key_that_is_not_set(server):
    headers = {"Host": "localhost", "x-api-key": "k"}
    assert fault_of(Access(settings(**server)).check_admin, headers) is Fault.FORBIDDEN


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost:8000", "[::1]:8000", "LOCALHOST"])
@pytest.mark.parametrize(
    "foreign",
    [
        {"Origin": "https://pages.example"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"},
        {"Host": "127.0.0.1.rebound.example", "Origin": "http://127.0.0.1.rebound.example"},
        {"Host": "[broken"},
        {"X-Forwarded-For": "203.0.113.9"},
    ],
)
def test_keyless_admin_serves_the_routers_own_page_and_no_other(host, foreign):
    access = Access(settings())
    own_page = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    access.check_admin(CIMultiDict({"Host": host}))
    access.check_admin(CIMultiDict(own_page))
    assert fault_of(access.check_admin, {"Host": host} | foreign) is Fault.FORBIDDEN
    assert fault_of(access.check_admin, own_page | foreign) is Fault.FORBIDDEN


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "10.1.2.3", "gateway.example"])
def test_an_open_port_must_be_asked_for(host):
    with pytest.raises(SetupError, match="--allow-unauthenticated"):
        check_exposure(settings(host=host, admin_key="root"))
    check_exposure(settings(host=host, allow_unauthenticated=True))
    check_exposure(settings(declared("red"), host=host))


@pytest.mark.parametrize(
    "keys", [{"admin_key": "abc"}, {"viewer_key": "abc"}, {"named_admin_keys": {"ana": "abc"}}]
)
def test_a_short_key_for_admin_is_taken_only_on_loopback(keys):
    check_exposure(settings(api_key=["k"], **keys))
    with pytest.raises(SetupError, match="could be guessed"):
        check_exposure(settings(api_key=["k"], host="0.0.0.0", **keys))


def test_a_reload_cannot_open_the_port_that_is_bound():
    access = Access(settings(host="0.0.0.0", api_key=["old"]))
    with pytest.raises(SetupError, match="beyond loopback"):
        access.reconfigure(settings(host="127.0.0.1"))
    assert tenant_of(access, "old").name == "default"
    access.reconfigure(settings(host="0.0.0.0", api_key=["new"]))
    assert fault_of(access.tenant, {"x-api-key": "old"}) is Fault.UNAUTHENTICATED


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (settings(declared("red"), api_key=["red-key"]), "in common"),
        (settings(declared("default"), api_key=["red-key"]), "name 'default'"),
        (settings(api_key=["red-key\r"]), "line end"),
        (settings(admin_key="red-key é"), "admin_key"),
    ],
)
def test_unusable_keys_are_refused_without_being_shown(bad, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        Access(bad)
    assert "red-key" not in str(refusal.value)


@pytest.mark.parametrize(
    ("before", "after", "door"),
    [
        (settings(declared("red")), settings(), "/admin and the API"),
        (settings(api_key=["k"], admin_key="root"), settings(admin_key="root"), "the API"),
        (settings(api_key=["k"], host="0.0.0.0"), settings(allow_unauthenticated=True), "the API"),
        (settings(admin_key="root"), settings(), "/admin"),
    ],
)
def test_no_reload_opens_what_was_shut(before, after, door):
    access = Access(before)
    with pytest.raises(SetupError, match=f"would open {door} to"):
        access.reconfigure(after)
    assert fault_of(access.check_admin, {}) in (Fault.FORBIDDEN, Fault.UNAUTHENTICATED)
    assert access.requires_key == ("API" in door)


def test_a_door_that_a_reload_shut_stays_shut_with_no_key_left():
    access = Access(settings())
    access.reconfigure(settings(declared("red"), admin_key="root"))
    access.reconfigure(settings(TenantSettings(name="red", keys=[])))
    with pytest.raises(SetupError):
        access.reconfigure(settings())
    for headers in ({}, {"x-api-key": "red-key"}, {"x-api-key": "root"}):
        assert fault_of(access.tenant, headers) is Fault.UNAUTHENTICATED
        assert fault_of(access.check_admin, headers) is Fault.FORBIDDEN


def test_a_database_always_needs_a_key_and_a_budget_needs_a_database():
    access = Access(settings(database="accounts.db", allow_unauthenticated=True))
    assert (fault_of(access.tenant, {}), fault_of(access.check_admin, {})) == (
        Fault.UNAUTHENTICATED,
        Fault.FORBIDDEN,
    )
    with pytest.raises(SetupError, match="needs --database"):
        Access(settings(declared("red", budget=5)))


def test_a_group_named_default_does_not_join_the_holders_of_api_key():
    server = ServerSettings(api_key=["plain"])
    access = Access(Settings(server=server, models=[], tenants=[TenantSettings(name="blue", keys=["b"])]))
    assert access._tenant_of_user("ana", ["default", "blue"]).name == "blue"
    with pytest.raises(RequestError, match="no tenant"):
        access._tenant_of_user("ana", ["default"])
