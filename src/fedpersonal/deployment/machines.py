"""Each machine's credentials, and the scripts that start it."""

from pathlib import Path

from fedpersonal.deployment import credentials
from fedpersonal.deployment.addresses import listening_address
from fedpersonal.deployment.credentials import AUTHORITY, NODE_KEY, SERVER_CERTIFICATE
from fedpersonal.deployment.shards import SERVER, node_folders
from fedpersonal.errors import BadInputError
from fedpersonal.storage import replace_file

START, REGISTER, RUN = "start.sh", "register.sh", "run.sh"
PUBLIC_KEYS = "nodes"
NEW_KEYS = f"delete {SERVER}/{RUN}, run `fedpersonal deploy` again, and copy the new files over"

_SCRIPT = """\
#!/bin/sh
# {purpose}
set -eu
cd "$(dirname "$0")"
exec fedpersonal machine {arguments} "$@"
"""


def equip(federation: Path, host: str, port: int) -> list[Path]:
    """Returns the nodes' folders."""
    nodes, server = node_folders(federation), federation / SERVER
    listen = listening_address(host, "--host")
    if (server / RUN).exists():
        raise BadInputError(
            f"{federation} has its keys already, and running machines depend on them; give "
            f"--keep-keys to write only the scripts, or delete {server / RUN} to replace all"
        )
    credentials.write_certificates(server, host)
    for folder in nodes:
        replace_file(folder / AUTHORITY, (server / AUTHORITY).read_bytes())
        public = credentials.write_node_key(folder / NODE_KEY)
        replace_file(server / PUBLIC_KEYS / f"{folder.name}.pub", public)
        _write_node_script(folder, host, port)
    _write_server_scripts(server, listen, port)
    return nodes


def rewrite_scripts(folder: Path, host: str, port: int) -> list[Path]:
    """Of a whole federation, or of one machine's folder. Returns the machines' folders."""
    listen, candidates = listening_address(host, "--host"), [folder, *sorted(folder.glob("*/"))]
    servers = [each for each in candidates if (each / SERVER_CERTIFICATE).exists()]
    nodes = [each for each in candidates if (each / NODE_KEY).exists() and (each / START).exists()]
    if not servers + nodes:
        raise BadInputError(f"{folder} has no keys to keep; give a folder that `deploy` wrote")
    for server in servers:
        if host not in (hosts := credentials.certified_hosts(server / SERVER_CERTIFICATE)):
            raise BadInputError(f"--host {host}: the server's certificate is for {hosts[0]}")
        _write_server_scripts(server, listen, port)
    for node in nodes:
        _write_node_script(node, host, port)
    return servers + nodes


def instructions(federation: Path, nodes: list[Path]) -> str:
    lines = [
        f"Copy each folder of {federation} to its machine, keeping its permissions. Then:",
        "",
        f"  on the server  {SERVER}/{START}",
        f"  there, once    {SERVER}/{REGISTER}",
        *(f"  on {node.name:<11} {node.name}/{START}" for node in nodes),
        f"  on the server  {SERVER}/{RUN}",
        "",
        "TLS and node authentication are on. Only the owner of the server's folder can register",
        "a node or start a run, and a node runs only the fedpersonal that is installed on it.",
    ]
    return "\n".join(lines)


def _write_node_script(folder: Path, host: str, port: int) -> None:
    purpose = "Starts this machine's node. Arguments go into its node config: share-samples=500"
    _script(folder / START, purpose, f"node {host}:{port}")


def _write_server_scripts(server: Path, listen: str, port: int) -> None:
    _script(server / START, "Starts the SuperLink.", f"server --host {listen} --port {port}")
    _script(server / REGISTER, "Lets nodes in, by their public keys.", "register")
    purpose = "Runs or resumes app/experiment.yaml: run.sh [FOLDER [KEY=VALUE]...]"
    _script(server / RUN, purpose, "run")


def _script(path: Path, purpose: str, arguments: str) -> None:
    replace_file(path, _SCRIPT.format(purpose=purpose, arguments=arguments))
    path.chmod(0o755)
