"""What the scripts that `deploy` writes run, each in its own machine's folder."""

import logging
import pkgutil
import secrets
import sys
import threading
from collections.abc import Sequence
from logging.handlers import TimedRotatingFileHandler
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from flwr.app import Context, RecordDict, UserConfig

from fedpersonal.clients import consent, node_factory
from fedpersonal.deployment import credentials, site
from fedpersonal.deployment.addresses import EVERYWHERE, LOOPBACK
from fedpersonal.deployment.files import occupied
from fedpersonal.deployment.flower import public_bytes, read_app
from fedpersonal.deployment.grids import ACCESS, Access, LoopbackGrid
from fedpersonal.deployment.invitations import Invitation, Sites
from fedpersonal.deployment.link import Link
from fedpersonal.deployment.machines import NEW_KEYS, PUBLIC_KEYS
from fedpersonal.deployment.server import listen, serving
from fedpersonal.deployment.services import write_unit
from fedpersonal.deployment.shards import SHARD
from fedpersonal.deployment.status import Status
from fedpersonal.errors import BadInputError, RunFailedError, describe

_CLIENT_APP = "fedpersonal.client_app:app"
_TEXTS = consent.FOLDER, consent.IMPORTS, consent.NETWORK


def run_server(folder: Path, host: str, port: int, certificate: str, key: str) -> None:
    from fedpersonal.deployment.control import controlling, write_flower_home  # not for nodes

    credentials.check_dates(folder / certificate, NEW_KEYS)
    with occupied(folder), listen(host, port) as listener:
        write_unit(folder, "server", sys.argv[1:])
        own = LOOPBACK if host == EVERYWHERE else host
        access = Access(address=f"{own}:{port}", secret=secrets.token_urlsafe())
        access.write(folder / ACCESS)
        write_flower_home(folder, access)
        link = Link(folder, Status(title=f"Server on port {port}"))
        with (
            controlling(link, folder) as control,
            serving(link, listener, folder, access.secret, control, (certificate, key)),
        ):
            print(f"Listening on {host}:{port}", flush=True)
            threading.Event().wait()


def log_to_file(path: Path, hours: int, backups: int) -> None:
    """As well as to the terminal. The file is begun anew after so many hours."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = TimedRotatingFileHandler(path, "h", hours, backups, "utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for handler in (file, logging.StreamHandler()):
        logging.getLogger("fedpersonal").addHandler(handler)


def register(folder: Path, keys: Sequence[Path]) -> None:
    """A new key in `nodes/` shuts out the one that its file had before."""
    if not keys:
        raise BadInputError(f"{folder / PUBLIC_KEYS} has no key to register")
    for path in keys:
        try:
            key = credentials.checked_key(load_ssh_public_key, path.read_bytes())
        except (BadInputError, OSError) as error:
            raise BadInputError(f"cannot register {path}: {error}") from None
        replaces = path.parent.resolve() == (folder / PUBLIC_KEYS).resolve()
        name = Sites(folder).register(path.stem, public_bytes(key).decode(), replaces)
        print(f"Registered {name}")


def run_app(folder: Path, app: Path, changes: UserConfig) -> None:
    """It is an ordinary Flower app, but only its ServerApp runs, and here."""
    grid = LoopbackGrid(folder)
    grid.get_node_ids()  # so that nothing is written if the server is not there
    sys.path.insert(0, str(app))
    try:
        server, client, config = read_app(app, changes)
        if pkgutil.resolve_name(client) is not pkgutil.resolve_name(_CLIENT_APP):
            raise BadInputError(
                f"the app's ClientApp, {client}, is not fedpersonal's, and these nodes run no "
                "other; it needs Flower's own flower-superlink and flower-supernode"
            )
        pkgutil.resolve_name(server)(grid, Context(grid.run.run_id, 0, {}, RecordDict(), config))
    except BadInputError as error:  # run.sh has always exited with 1
        raise RunFailedError(str(error)) from None


def run_node(folder: Path, address: str, pairs: Sequence[str]) -> None:
    config = {node_factory.SHARD: str(folder / SHARD)} | node_config(pairs)
    key = credentials.read_node_key(folder / credentials.NODE_KEY, "copy this node's folder again")
    authority = (folder / credentials.AUTHORITY).read_text()
    write_unit(folder, "node", sys.argv[1:])
    site.serve(
        Invitation(site="", secret="", address=address, authority=authority),
        folder,
        pkgutil.resolve_name(_CLIENT_APP),
        config,
        tell_error=describe,  # whoever wrote the shards has seen the data
        key=key,
    )


def node_config(pairs: Sequence[str]) -> UserConfig:
    config: UserConfig = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if key == consent.CAP and text.replace("_", "").isdecimal():
            config[key] = int(text)
        elif key == consent.EXPORT and text in ("true", "false"):
            config[key] = text == "true"
        elif key in _TEXTS and equals:
            config[key] = text
        else:
            raise BadInputError(
                f"{pair}: give share-samples=NUMBER, export-models=true or false, state-dir=PATH, "
                "imports=NAMES or network=NAME"
            )
    return config
