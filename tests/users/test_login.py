"""The host's JWTs, and tokens that are bound to a user."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from chordal import InvalidInput, Settings, Unavailable
from chordal.interfaces.http import tokens
from support.host import DAY, KEY, signed

CLAIMS = {"sub": "ann", "tenant": "north", "aud": "chordal", "iss": "idp", "exp": time.time() + DAY}


def holder(token, secret=None, **config):
    login = json.dumps({"audience": "chordal", **config})
    listed = '{"ops": "ops-4f9c1e7a55d0"}'
    settings = Settings.load(_env_file=None, api_tokens=listed, jwt=login, jwt_secret=secret)
    return asyncio.run(tokens.load(settings).holder(token.encode()))


@pytest.mark.parametrize("api", [lambda host: host.api("phone"), lambda host: host.login("ann")])
def test_a_user_submits_as_themselves_and_goes_on_record(host, unique, api):
    ann, task = api(host), {"prompt": unique, "require_approval": True}
    assert ann.post("/tasks", json=task | {"user": "bob"}).status_code == 403
    assert ann.get("/tasks?user=bob").status_code == 403
    id = ann.post("/tasks", json=task).json()["id"]
    assert ann.post(f"/holds/{host.holds(id)[0].id}/approve").status_code == 403
    assert host.login("bob").get(f"/tasks/{id}").status_code == 404
    assert host.login("boss", scope="chordal:tenant").get(f"/tasks/{id}").json()["user"] == "ann"
    ann.post(f"/tasks/{id}/cancel").raise_for_status()
    summary = host.client.task(id).summary
    assert (summary.tenant, summary.user, summary.error) == ("north", "ann", "Cancelled by ann.")


def test_a_jwt_sends_signals_only_with_that_right(host, unique):
    ann, signal = host.login("ann"), {"name": "paid"}
    id = ann.post("/tasks", json={"prompt": unique, "require_approval": True}).json()["id"]
    senders = [ann, *(host.login(user, scope="chordal:signals") for user in ("bob", "ann"))]
    sent = [each.post(f"/tasks/{id}/signals", json=signal).status_code for each in senders]
    assert sent == [403, 404, 200]
    assert [event.by for event in host.client.task(id).find("signalled")] == ["ann"]
    host.client.cancel(id)


@pytest.mark.parametrize(
    ("token", "cause"),
    [
        (signed("ann", exp=time.time() - 60), "expired"),
        (signed("ann", exp=None), "exp"),
        (signed("ann", nbf=time.time() + 3600), "not yet valid"),
        (signed("ann", aud="another-service"), "Audience"),
        (signed("ann", key=KEY[::-1]), "Signature"),
        (jwt.encode(CLAIMS, None, "none"), "alg"),
        (signed("ann", tenant=None), "no claim 'tenant'"),
        (signed("ann", tenant=""), "tenant"),
        (signed(None), "no claim 'sub'"),
        (signed("expiry"), "can't be 'expiry'"),
        ("a.b.c", "not valid"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_bad_jwt_is_refused_with_its_cause(host, token, cause):
    reply = host.bearer(token).get("/me")
    assert reply.status_code == 401 and cause in reply.json()["error"]


def test_rights_come_from_the_claims_that_the_host_names():
    names = {"user": "email", "tenant": "https://shop.example/org", "rights": "realm.roles"}
    config = {"claims": names, "roles": {"support": ["decide", "tenant"], "admin": ["operator"]}}

    def of(*roles):
        claims = {"email": "a@b.example", names["tenant"]: 12, "realm": {"roles": roles}}
        found = holder(signed("x", **claims), KEY, **config)
        return found.name, found.tenant, found.user, found.decide, found.context

    assert of("decide", "operator") == ("a@b.example", "12", "a@b.example", "questions", False)
    assert of("support", "chordal:context") == ("a@b.example", "12", None, True, True)
    assert of("admin") == ("a@b.example", None, None, True, True)
    assert holder(signed(7, tenant=None), KEY, tenant="only").user == "7"


def test_a_public_key_takes_only_its_own_signatures():
    key = ec.generate_private_key(ec.SECP256R1())
    form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    pem = key.public_key().public_bytes(*form).decode()
    assert holder(jwt.encode(CLAIMS, key, "ES256"), public_key=pem).user == "ann"
    other = jwt.encode(CLAIMS, rsa.generate_private_key(65537, 2048), "RS256")
    for token in (signed("ann"), other):
        with pytest.raises(InvalidInput, match="not valid"):
            holder(token, public_key=pem)


def test_an_identity_providers_keys_are_fetched():
    key = rsa.generate_private_key(65537, 2048)
    published = jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "1"}
    replies = [json.dumps({"keys": [published]})] * 3 + ["<html>Down</html>"]

    class Provider(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(replies.pop(0).encode())

    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def check(kid="1", **claims):
            token = jwt.encode(CLAIMS | claims, key, "RS256", {"kid": kid})
            return holder(token, issuer="idp", jwks_url=f"http://127.0.0.1:{server.server_port}/k")

        assert check().tenant == "north"
        with pytest.raises(InvalidInput, match="issuer"):
            check(iss="another")
        with pytest.raises(InvalidInput, match="signing key"):
            check(kid="2")
        with pytest.raises(Unavailable):
            check()
        server.shutdown()


@pytest.mark.parametrize(
    ("secret", "config", "cause"),
    [
        (None, {}, "give one of"),
        ("short", {}, "32 characters"),
        (None, {"public_key": "x"}, "not a public key"),
        (None, {"jwks_url": "https://idp.example/keys"}, "needs an `issuer`"),
        (None, {"jwks_url": "http://idp.example/keys", "issuer": "idp"}, "jwks_url"),
        (KEY, {"roles": {"a": ["aprove"]}}, "roles.a"),
    ],
)
def test_unsafe_settings_are_refused(secret, config, cause):
    with pytest.raises(InvalidInput, match=cause):
        holder("", secret, **config)


def test_an_end_user_cannot_go_around_the_projects_agents(host, unique):
    def status(token, path="/tasks", **fields):
        return host.api(token).post(path, json=fields).status_code

    around = {"prompt": unique, "capabilities": ["whoami"]}
    refused = host.api("kiosk").post("/tasks", json=around)
    assert refused.status_code == 403 and "auto, desk, helper" in refused.text
    assert status("kiosk", "/plans", calls=[{"capability": "whoami"}]) == 403
    chat = {"model": "default", "messages": [{"role": "user", "content": unique}]}
    assert status("kiosk", "/v1/chat/completions", **chat) == 404
    assert status("kiosk", prompt=unique, agent="desk") == status("north", **around) == 200

    by_backend = host.client.submit(unique, tenant="north", user="ann", require_approval=True)
    assert status("kiosk", f"/tasks/{by_backend}/messages", text="Call whoami.") == 403
    host.client.cancel(by_backend)
    assert status("kiosk", f"/tasks/{by_backend}/retry") == 403


def test_a_token_uses_only_the_agents_that_it_lists(host, unique):
    api = host.api("helpline")
    assert [each["name"] for each in api.get("/agents").json()] == ["helper"]
    assert [each["name"] for each in api.get("/agents?built_in=true").json()] == ["helper"]
    for agent, status in {"helper": 200, "desk": 403, "auto": 403, None: 403}.items():
        assert api.post("/tasks", json={"prompt": unique, "agent": agent}).status_code == status
    unknown = api.post("/tasks", json={"prompt": unique, "agent": "zzz"}).json()["error"]
    assert unknown == "Unknown agent 'zzz'. Known: helper."


def test_a_jwt_gets_its_agents_from_the_settings_or_from_a_right():
    assert holder(signed("ann"), KEY).agents is None
    assert holder(signed("ann"), KEY, agents=["desk"]).agents == ("desk",)
    assert holder(signed("ann", scope="chordal:agents"), KEY, agents=["desk"]).agents == ("*",)
