"""Nobody gets in who does not belong. Every server here is the test's own."""

import asyncio
import ctypes
import json
import shutil
import ssl
import stat
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest
from deployment.sites import HOST, ask, echo, in_background, join, until
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from helpers import snapshot

from fedpersonal.deployment import credentials, flower
from fedpersonal.deployment.control import controlling
from fedpersonal.deployment.gate import EXCHANGE, NODES, Gate
from fedpersonal.deployment.greeting import JOIN
from fedpersonal.deployment.invitations import Sites, read_invitation
from fedpersonal.deployment.link import Link
from fedpersonal.deployment.organizer import organize
from fedpersonal.deployment.server import listen, serving
from fedpersonal.deployment.status import Status
from fedpersonal.errors import BadInputError

RIGHTS = {"authorization": "Bearer the secret"}
CLONE_NEWNET = 0x40000000


def new_key(path):
    credentials.write_node_key(path)
    return credentials.read_node_key(path, "")


@contextmanager
def deployed_server(folder, host=HOST):
    """As `deploy` sets one up. Yields it, its port and what a client needs to trust it."""
    credentials.write_certificates(folder, host)
    link = Link(folder, Status(title="test"))
    with listen("0.0.0.0" if host != HOST else host, 0) as listener:
        port = listener.getsockname()[1]
        with (
            controlling(link, folder) as control,
            serving(link, listener, folder, "the secret", control),
        ):
            yield link, port, ssl.create_default_context(cafile=folder / "ca.crt")


def showing_the_secret(context, call_next):
    context.request.headers.update(RIGHTS)
    return call_next(context)


def check_that_no_run_starts_and_no_node_registers(link, url, tls, key, has_secret=False):
    state = link.superlink.app.state.linkstate_factory.state()
    interceptors = [SimpleNamespace(intercept=showing_the_secret)] * has_secret
    with ControlHttpClient(url, verify=tls, interceptors=interceptors) as control:
        public = flower.public_bytes(key.public_key())
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            control.RegisterNode(RegisterNodeRequest(public_key=public))
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            control.StartRun(StartRunRequest())
    assert (len(state.nodes), len(state.run_ids)) == (0, 1)


def test_a_local_caller_without_the_secret_gets_nothing(tmp_path):
    with deployed_server(tmp_path) as (link, port, tls):
        url, key = f"https://{HOST}:{port}", new_key(tmp_path / "key")
        check_that_no_run_starts_and_no_node_registers(link, url, tls, key)
        paths = {path for _, path in PROTOBUF_REQUEST_TYPES} | {"/docs", "/health", NODES, EXCHANGE}
        assert {"/v1/control/start-run", "/v1/fleet/register-node"} < paths > flower.FLEET_ROUTES
        with httpx.Client(base_url=url, verify=tls, trust_env=False) as client:
            answers = {path: client.post(path).status_code for path in paths}
            assert answers == {path: 401 if path in flower.FLEET_ROUTES else 403 for path in paths}
            assert client.post(NODES, headers={"authorization": "Bearer no"}).status_code == 403
            assert client.post(NODES, headers=RIGHTS).json() == []
            control = {p for p in paths if p.startswith(flower.CONTROL)}
            granted = {p for p in control if client.post(p, headers=RIGHTS).status_code != 403}
            assert granted == flower.CONTROL_ROUTES
            assert client.post(JOIN, content=bytes(100_000)).status_code == 413
            assert client.post(JOIN, json={"key": "nonsense"}).status_code == 409
            own = flower.public_bytes(key.public_key()).decode()
            assert client.post(JOIN, json={"key": own}).status_code == 401
            assert client.post(JOIN, json={"key": own, "site": "north"}).status_code == 409
        assert Sites(tmp_path).read() == {}


def test_another_machine_gets_nothing_even_with_the_secret(tmp_path):
    def in_a_network_of_its_own(host="10.77.0.1"):
        # It holds for this thread, and for the threads and processes that it starts.
        if not shutil.which("ip") or ctypes.CDLL(None).unshare(CLONE_NEWNET):
            pytest.skip("making a network namespace needs root and iproute2")
        setup = f"link set lo up\naddress add {host}/32 dev lo\n"
        subprocess.run(["ip", "-batch", "-"], input=setup.encode(), check=True)
        with deployed_server(tmp_path, host) as (link, port, tls):
            url, key = f"https://{host}:{port}", new_key(tmp_path / "key")
            check_that_no_run_starts_and_no_node_registers(link, url, tls, key, has_secret=True)
            headers = RIGHTS | {"x-forwarded-for": HOST}
            with httpx.Client(verify=tls, headers=headers, trust_env=False) as client:
                return [client.post(f"https://{h}:{port}{NODES}").status_code for h in (host, HOST)]

    assert in_background(in_a_network_of_its_own).result() == [403, 200]


@pytest.mark.parametrize(
    ("secret", "caller", "status"),
    [("the secret", HOST, 200), ("the secret", "10.77.0.2", 403), ("", HOST, 403)],
)
def test_the_organizer_needs_both_the_address_and_a_secret(secret, caller, status, tmp_path):
    gate = Gate(Link(tmp_path, Status(title="test")), secret)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(gate, client=(caller, 1)))
    call = client.post(f"https://{HOST}{NODES}", headers={"authorization": f"Bearer {secret}"})
    assert asyncio.run(call).status_code == status


def test_a_sites_public_key_is_not_enough(tmp_path, monkeypatch):
    key, other = new_key(tmp_path / "key"), new_key(tmp_path / "other")
    Sites(tmp_path).register("north", public := flower.public_bytes(key.public_key()).decode())
    with deployed_server(tmp_path) as (link, port, tls):
        welcome = httpx.post(
            f"https://{HOST}:{port}{JOIN}", json={"key": public}, verify=tls
        ).json()
        monkeypatch.setattr(flower, "public_bytes", lambda _: public.encode())
        forger, owner = (flower.FleetClient(f"{HOST}:{port}", tls, own) for own in (other, key))
        for client in (forger, owner):
            client.identify(welcome["node"], welcome["time"])
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            forger.heartbeat()
        assert link.present() == []
        owner.heartbeat()
        assert link.present() == [welcome["node"]]
        for client in (forger, owner):
            client.close(taking_leave=False)


def test_an_invitation_binds_to_the_first_key_until_it_is_reissued(tmp_path):
    server = tmp_path / "server"
    with organize(server, ["north"], HOST, 0) as organizer:
        rivals = [join(organizer, "north", tmp_path / f"site {n}") for n in range(4)]
        until(lambda: sum(rival.done() for rival in rivals) == 3)
        (first,) = (rival for rival in rivals if not rival.done())
        for rival in set(rivals) - {first}:
            assert "another key has used the invitation of north" in str(rival.exception())
        assert ask(organizer.grid) == organizer.sites
        old = read_invitation(organizer.invitations["north"])
        assert Sites(server).reissue("north") == organizer.invitations["north"]
        second = join(organizer, "north", tmp_path / "new")
        with pytest.raises(BadInputError, match="has replaced it"):
            join(organizer, "north", tmp_path / "late", secret=old.secret).result()
        until(lambda: Sites(server).read()["north"].key)
        assert ask(organizer.grid) == organizer.sites
        assert "has replaced it" in str(first.exception())
    assert second.result()
    with organize(server, ["north"], HOST, 0) as organizer:
        assert "another key" in str(join(organizer, "north", tmp_path / "site 0").exception())
    with pytest.raises(BadInputError, match="has invited no site 'nroth'; it has north"):
        Sites(server).reissue("nroth")

    own, files = (tmp_path / "new/connection/node.key").read_bytes(), snapshot(tmp_path)
    assert [path.parent.parent.name for path, content in files.items() if own in content] == ["new"]
    secret = read_invitation(organizer.invitations["north"]).secret.encode()
    private = [p for p, content in files.items() if secret in content or b"PRIVATE KEY" in content]
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}


def test_a_site_runs_no_other_app_and_says_so(tmp_path, caplog):
    calls = []
    with organize(tmp_path / "server", ["north"], HOST, 0) as organizer:
        site = join(organizer, "north", tmp_path / "north", echo(calls.append))
        ask(organizer.grid, "ours")
        for app, code in [("someone/else", ""), (flower.OUR_APP, "0" * 64)]:
            organizer.link.superlink.start_run(app, code)
            (error,) = ask(organizer.grid, "theirs").values()
            assert "runs only the fedpersonal that is installed" in error.reason
            assert f"Refused the server's app '{app}'" in caplog.text
    assert (site.result(), calls) == (True, ["ours"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "damaged or not ours"),
        (b"[1]", "damaged or not ours"),
        (b"\xff\xfe\xfd", "damaged or not ours"),
        ({"format": 2}, "format version 2.*upgrade"),
        ({"address": "user@elsewhere/x:1"}, "damaged or not ours"),
    ],
)
def test_a_bad_invitation_is_named(content, message, tmp_path):
    Sites(tmp_path).invite(["north"], "fl.example.org:9092", "", {"label": "réponse"})
    path = tmp_path / "invitations/north.json"
    path.write_text(path.read_text().replace("\n", "\r\n"), "utf-8-sig")  # as mail may leave it
    assert read_invitation(path).settings == {"label": "réponse"}
    if isinstance(content, dict):
        content = json.dumps(json.loads(path.read_bytes()) | content).encode()
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(BadInputError, match=message):
        read_invitation(path)


def test_data_in_place_of_the_invitation_is_told_the_order(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    with pytest.raises(BadInputError, match="invitation first and the data second"):
        read_invitation(path)


@pytest.mark.parametrize("names", [[], ["../up"], ["a", ""], ["North", "north"], ["a\n"]])
def test_a_sites_name_must_be_able_to_name_a_file(names, tmp_path):
    with pytest.raises(BadInputError, match="name"), organize(tmp_path / "new", names, HOST, 0):
        pass
    assert not (tmp_path / "new").exists()
