"""What a team brings along, and who did what: routes, keys by digest, keys' limits, tokens and logs."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import openai
import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from websockets.sync.client import connect

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from warmroute_workers.__main__ import main

CHAT = {"model": "sim", "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 4}
SIGNERS = {"RS256": rsa.generate_private_key(65537, 2048), "ES256": ec.generate_private_key(ec.SECP256R1())}
CONFIG = """
viewer_key = {{env = "VIEWER"}}
named_admin_keys = {{ana = "secret-ana"}}
price = {{output = 250000}}

[jwt]
issuer = "https://id.example"
jwks_url = "http://127.0.0.1:{port}/keys"
audience = "warmroute"
tenant_claim = "org.teams"
admins = ["boss"]

[[tenants]]
name = "red"

[[tenants]]
name = "gone"
keys = []
"""


class KeySet(BaseHTTPRequestHandler):
    def do_GET(self):
        keys = [
            jwt.get_algorithm_by_name(name).to_jwk(SIGNERS[name].public_key(), as_dict=True) | {"kid": name}
            for name in self.server.published
        ]
        self.send_response(200 if keys else 500)
        self.end_headers()
        self.wfile.write(json.dumps({"keys": keys}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), KeySet) as server:
        server.published = ["RS256"]
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, provider):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_worker()
        (cluster.folder / "warmroute.toml").write_text(CONFIG.format(port=provider.server_port))
        yield cluster


def start(cluster):
    files = "--config", cluster.folder / "warmroute.toml", "--database", cluster.folder / "people.db"
    return cluster.add_router(*files, admin_key="secret-root", environment={"VIEWER": "secret-viewer"})


@pytest.fixture(scope="module")
def router(cluster):
    router = start(cluster)
    yield router
    assert "secret-" not in router.process.output() and "eyJ" not in router.process.output()


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def admin(router, method, path, body=None, key="secret-root"):
    answer = router.request(method, f"/admin/{path}", body, bearer(key))
    assert answer.status == 200, answer.body
    return answer.json()


def new_key(router, tenant="red", **fields):
    return admin(router, "POST", "keys", {"tenant": tenant, **fields})


def chat(router, secret, **fields):
    return router.post("/v1/chat/completions", CHAT | fields, bearer(secret))


def token(algorithm="RS256", signer=None, kid=None, **changes):
    claims = {
        "iss": "https://id.example",
        "aud": "warmroute",
        "exp": time.time() + 600,
        "sub": "dev@example.com",
    }
    claims |= {"org": {"teams": ["staff", "red"]}} | changes
    claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(claims, signer or SIGNERS.get(algorithm), algorithm, {"kid": kid or algorithm})


def logged(router, **wanted):
    def find():
        lines = [json.loads(line) for line in router.process.output().splitlines() if line.endswith("}")]
        return [line for line in lines if wanted.items() <= line.items()]

    return wait_until(find, 10)[-1]


def digest(secret):
    return hashlib.sha256(secret.encode()).hexdigest()


def test_a_base_url_needs_no_version(router):
    client = openai.OpenAI(base_url=router.url, api_key=new_key(router)["key"])
    assert client.chat.completions.create(**CHAT).choices and client.models.retrieve("sim").id == "sim"
    assert client.completions.create(model="sim", prompt="a", max_tokens=1).choices
    assert client.embeddings.create(model="sim", input="a").data and client.models.list().data
    response = client.responses.create(model="sim", input="Hello.", max_output_tokens=16)
    assert client.responses.retrieve(response.id).id == response.id
    assert router.post("/chat/completions", CHAT).status == 401


def test_a_key_is_taken_over_by_its_digest(router):
    assert "key" not in new_key(router, sha256=digest("secret-old").upper())
    assert (chat(router, "secret-old").status, chat(router, digest("secret-old")).status) == (200, 401)
    for sha256 in (digest("secret-old"), digest("secret-root"), "secret-old", ""):
        body = {"tenant": "red", "sha256": sha256}
        assert router.post("/admin/keys", body, router.admin_headers).status == 400


def test_many_keys_are_imported_and_a_second_run_skips_them(router):
    def run(rows):
        arguments = ["keys", "import", "-", "--tenant=red", f"--url={router.url}", "--admin-key=secret-root"]
        return CliRunner().invoke(main, arguments, input=f"sha256,name,tenant,requests_per_minute\n{rows}")

    rows = "".join(f"{digest(f'secret-{number}')},Zoë {number},,1\n" for number in range(1200))
    assert "no tenant 'blue'" in run(f"{digest('secret-0')},a,,\n{digest('secret-x')},b,blue,").output
    assert chat(router, "secret-0").status == 401
    assert "Imported 200, and skipped 0" in run(rows).output
    assert "Imported 0, and skipped 1000" in run(rows).output
    assert [chat(router, "secret-1199").status for _ in range(2)] == [200, 429]
    assert logged(router, key_name="Zoë 1199")


def test_a_keys_rates_are_its_own_and_inside_its_tenants(router):
    admin(router, "PUT", "tenants/rated", {"requests_per_minute": 3})
    slow, small = (
        new_key(router, "rated", requests_per_minute=1),
        new_key(router, "rated", tokens_per_minute=5),
    )
    for limited in (slow, small):
        first, second = (chat(router, limited["key"]) for _ in range(2))
        assert (first.status, second.status) == (200, 429) and limited["id"].encode() in second.body
    ample = new_key(router, "rated", requests_per_minute=100)["key"]
    assert [chat(router, ample).status for _ in range(2)] == [200, 429]


def test_a_keys_budget_binds_that_key_on_every_replica(cluster, router):
    capped, free = new_key(router, budget=2, budget_period="day"), new_key(router)
    statuses = [chat(router, capped["key"], ignore_eos=True).status for _ in range(3)]  # each costs 1
    assert statuses[:2] == [200, 200] and statuses[2] != 200 == chat(router, free["key"]).status
    admin(router, "GET", "usage")
    other = start(cluster)
    assert capped["id"].encode() in chat(other, capped["key"]).body
    changed = admin(other, "PATCH", f"keys/{capped['id']}", {"budget": 5})
    assert (changed["spent"], changed["budget_period"], chat(other, capped["key"]).status) == (2, "day", 200)
    other.kill()


def test_a_token_stands_for_a_key_and_usage_names_its_user(router):
    assert chat(router, token()).status == 200
    assert router.post("/v1/messages", CHAT, {"x-api-key": token(org={"teams": "red"})}).status == 200
    rows = admin(router, "GET", "usage?group_by=key&tenant=red")
    assert [row["requests"] for row in rows if row["key"] == "dev@example.com"] == [2]
    assert not router.get("/v1/usage", bearer(token(sub="other"))).json()
    assert logged(router, key_name="dev@example.com")["tenant"] == "red"


@pytest.mark.parametrize(
    "changes",
    [
        {"exp": time.time() - 1},
        {"exp": None},
        {"nbf": time.time() + 3600},
        {"iss": "https://id.example.evil"},
        {"aud": "another"},
        {"aud": None},
        {"sub": None},
        {"sub": "a\nb"},
        {"org": None},
        {"org": {"teams": ["gone", "nobody", {}]}},
        {"algorithm": "none", "kid": "RS256"},
        {"algorithm": "HS256", "signer": "a secret of at least thirty-two bytes", "kid": "RS256"},
        {"signer": rsa.generate_private_key(65537, 2048)},
        {"kid": "unknown"},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_other_tokens_are_refused(router, changes):
    assert chat(router, token(**changes)).status == 401


def test_a_token_ends_on_an_open_socket(router):
    url, expires_s = f"ws://127.0.0.1:{router.port}/responses", int(time.time()) + 3
    with connect(url, additional_headers=bearer(token(exp=expires_s)), proxy=None) as socket:
        time.sleep(max(expires_s - time.time(), 0))
        socket.send(json.dumps({"type": "response.create", "model": "sim", "input": "Hello."}))
        assert "expired" in socket.recv()


def test_known_signing_keys_outlast_an_outage_and_new_ones_are_learnt(router, provider):
    provider.published = []
    assert (chat(router, token("ES256")).status, chat(router, token()).status) == (503, 200)
    provider.published = ["ES256"]
    assert (chat(router, token("ES256")).status, chat(router, token()).status) == (200, 401)
    provider.published = ["RS256"]
    assert chat(router, token()).status == 200


def test_a_viewer_reads_everything_and_changes_nothing(router):
    viewer = bearer("secret-viewer")
    for path in ("status", "workers", "tenants", "keys", "usage", "audit", "adapters", "requests"):
        assert router.get(f"/admin/{path}", viewer).status == 200
    changes = [
        "POST reload",
        "POST keys",
        "PUT tenants/x",
        "PATCH keys/x",
        "DELETE workers",
        "POST workers/drain",
    ]
    for method, path in map(str.split, changes):
        assert router.request(method, f"/admin/{path}", {}, viewer).status == 403
    assert chat(router, "secret-viewer").status == 401
    assert (
        chat(router, new_key(router)["key"]).status == 200
        and b"tenant=" in router.get("/metrics", viewer).body
    )


def test_the_audit_trail_and_the_log_say_who_did_it(router):
    admin(router, "PUT", "tenants/made", key="secret-ana")
    admin(router, "POST", "reload", key=token(sub="boss"))
    assert router.get("/admin/keys", bearer(token())).status == 401
    for _ in range(30):
        assert router.get("/admin/keys", bearer("secret-guess")).status == 401
    trail = admin(router, "GET", "audit?limit=40")
    did = [(entry["action"], entry["actor"]) for entry in trail if entry["address"] == "127.0.0.1"]
    assert {("tenant.put", "ana"), ("settings.reload", "jwt:boss")} <= set(did)
    assert 0 < did.count(("admin.refuse", None)) <= 10
    assert (
        logged(router, actor="ana", method="PUT")
        and logged(router, route="/admin/keys", status=401)["address"]
    )


def test_a_request_is_traced_to_a_person_and_failures_are_listed(router):
    admin(router, "PUT", "tenants/oncall")
    key = new_key(router, "oncall", name="Ana's laptop")
    headers = bearer(key["key"]) | {"X-Forwarded-For": "10.1.2.3"}
    router.post("/v1/messages", CHAT | {"metadata": {"user_id": "u-7"}}, headers)
    line = logged(router, user="u-7", key_id=key["id"], key_name="Ana's laptop")
    assert (line["address"], line["forwarded_for"]) == ("127.0.0.1", "10.1.2.3")
    chat(router, key["key"], model="other", user="u-8")

    def outcomes(query):
        return [each["outcome"] for each in admin(router, "GET", f"requests?tenant=oncall&{query}")]

    assert outcomes("outcome=") == ["unknown_model", "ok"] and outcomes("outcome=ok") == ["ok"]
    assert (
        outcomes("outcome=failed")
        == outcomes("outcome=unknown_model")
        == outcomes("limit=1")
        == ["unknown_model"]
    )
    assert router.get("/admin/requests?outcome=bad", router.admin_headers).status == 400
