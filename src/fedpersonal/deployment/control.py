"""Flower's Control API on a deployed server, for the `flwr` command of the server's owner.

Runs are kept in a state of their own, which no node can reach, so an app's code stays here. Like
`flower.py`, this uses Flower's private API.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.serialization import load_pem_public_key
from fastapi import FastAPI, HTTPException, Request, Response
from flwr.cli import constant as keys
from flwr.cli.install import install_from_fab
from flwr.common.constant import LOG_STREAM_INTERVAL, AuthnType, Status, SubStatus
from flwr.proto import control_pb2
from flwr.proto.task_pb2 import Task
from flwr.supercore.credential_store.file_credential_store import FileCredentialStore
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.superlink.main import create_app

from fedpersonal.deployment.credentials import AUTHORITY, checked_key
from fedpersonal.deployment.flower import CONTROL, FLOWER_HOME, public_bytes
from fedpersonal.deployment.grids import Access
from fedpersonal.deployment.invitations import Sites
from fedpersonal.deployment.link import Link
from fedpersonal.errors import BadInputError, describe
from fedpersonal.storage import replace_file

POLL_SECONDS = 0.25

_CONNECTION = """\
[superlink]
default = "federation"

[superlink.federation]
address = "{address}"
root-certificates = {authority}
"""


def write_flower_home(folder: Path, access: Access) -> None:
    """With this as FLWR_HOME, `flwr` finds the server and shows the secret, as after a login."""
    home = folder / FLOWER_HOME
    authority = json.dumps(str(folder / AUTHORITY), ensure_ascii=False)
    connection = _CONNECTION.format(address=access.address, authority=authority)
    replace_file(home / "config.toml", connection)
    store = FileCredentialStore(home / "credentials.yaml")
    store.set(keys.AUTHN_TYPE_STORE_KEY % access.address, AuthnType.OIDC.encode())
    for key in (keys.ACCESS_TOKEN_STORE_KEY, keys.REFRESH_TOKEN_STORE_KEY):
        store.set(key % access.address, access.secret.encode())


@contextmanager
def controlling(link: Link, folder: Path) -> Iterator[FastAPI]:
    """The app answers whoever calls it, so it must stand behind a Gate."""
    app, runs = _node_routes(link, Sites(folder)), _Runs(folder)
    app.mount("", runs.app)
    (thread := threading.Thread(target=runs.serve, daemon=True)).start()
    try:
        yield app
    finally:
        runs.stopped.set()
        thread.join()


class _Runs:
    """Flower records, lists and stops the runs. This starts a process for each ServerApp."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.app, self.stopped = folder, create_app(), threading.Event()
        self._state = self.app.state.linkstate_factory.state()
        self._processes: dict[int, subprocess.Popen[str]] = {}

    def serve(self) -> None:
        while not self.stopped.wait(POLL_SECONDS):
            for task in self._state.get_tasks():
                if task.status.status == Status.PENDING:
                    self._start(task)
                elif task.status.status == Status.FINISHED and task.task_id in self._processes:
                    self._processes.pop(task.task_id).terminate()
        for process in self._processes.values():
            process.terminate()

    def _start(self, task: Task) -> None:
        state, name = self._state, task.task_id
        state.claim_task(name)
        state.activate_task(name)
        state.task_token_store.clear()  # or the run ends a minute after its last heartbeat
        (run,) = state.get_run_info(run_ids=[task.run_id])
        try:
            fab, home = state.get_fab(run.fab_hash).content, self._folder / FLOWER_HOME
            words = str(install_from_fab(fab, home, True)), json.dumps(run.override_config)
            self._processes[name] = process = subprocess.Popen(
                [sys.executable, "-u", "-m", "fedpersonal", "machine", "app", *words],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        except Exception as error:
            self._finish(name, describe(error), True)
            return
        threading.Thread(target=self._follow, args=(name, process), daemon=True).start()

    def _follow(self, name: int, process: subprocess.Popen[str]) -> None:
        line = ""
        with process:
            for line in process.stdout or ():
                self._state.add_task_log(name, line)
        self._finish(name, line.strip(), bool(process.returncode))

    def _finish(self, name: int, last_words: str, failed: bool) -> None:
        # Flower's stream of logs ends with the run, and would drop lines that it has not sent.
        self.stopped.wait(2 * LOG_STREAM_INTERVAL)
        status = SubStatus.FAILED if failed else SubStatus.COMPLETED
        self._state.finish_task(name, status, last_words * failed)


def _node_routes(link: Link, sites: Sites) -> FastAPI:
    """They change the same list as `register.sh`, which outlasts the server."""
    app = FastAPI(openapi_url=None)

    def answer(message: Any) -> Response:
        return Response(message.SerializeToString(), media_type=PROTOBUF_MEDIA_TYPE)

    def registered() -> dict[int, str]:
        link.refresh()
        return {link.nodes[name]: name for name in sites.read()}

    @app.post(f"{CONTROL}register-node")
    async def register(request: Request) -> Response:
        asked = control_pb2.RegisterNodeRequest.FromString(await request.body())
        try:
            key = public_bytes(checked_key(load_pem_public_key, asked.public_key)).decode()
            name = sites.register(asked.name or "node", key, replaces=False)
        except BadInputError as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from None
        link.refresh()
        return answer(control_pb2.RegisterNodeResponse(node_id=link.nodes[name]))

    @app.post(f"{CONTROL}unregister-node")
    async def unregister(request: Request) -> Response:
        node = control_pb2.UnregisterNodeRequest.FromString(await request.body()).node_id
        if not (name := registered().get(node)):
            raise HTTPException(HTTPStatus.NOT_FOUND, f"no node has the id {node}")
        sites.remove(name)
        link.refresh()
        return answer(control_pb2.UnregisterNodeResponse())

    @app.post(f"{CONTROL}list-nodes")
    def list_nodes() -> Response:
        names = registered()
        found = control_pb2.ListNodesResponse(
            nodes_info=link.superlink.node_info(list(names)), now=datetime.now(UTC).isoformat()
        )
        for node in found.nodes_info:
            node.name = names[node.node_id]
        return answer(found)

    return app
