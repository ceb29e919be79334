"""Each machine's credentials, and the scripts that start Flower's own programs with them."""

import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path

from fedpersonal.deployment.credentials import node_keys, server_credentials, write_private
from fedpersonal.deployment.shards import SERVER, SHARD, node_folders
from fedpersonal.errors import BadInputError

START, REGISTER, RUN = "start.sh", "register.sh", "run.sh"
DEFAULT_NODE_PORT = 9094

_OPENING = """\
#!/bin/sh
# {purpose}
set -eu
cd "$(dirname "$0")"
export FLWR_HOME="$PWD/flower" FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
"""
_SUPERLINK = """\
exec flower-superlink --host {listen} --port {port} --database state.db \\
  --ssl-ca-certfile ca.crt --ssl-certfile server.crt --ssl-keyfile server.key \\
  --enable-supernode-auth --disable-runtime-dependency-installation "$@"
"""
# Flower wants an absolute path for the certificate, and the folder may have been moved.
_CONNECTION = """\
mkdir -p "$FLWR_HOME"
cat > "$FLWR_HOME/config.toml" <<END
[superlink]
default = "federation"

[superlink.federation]
address = "{loopback}:{port}"
root-certificates = '''$PWD/ca.crt'''
END
"""
_REGISTER = """\
[ $# -gt 0 ] || set -- nodes/*.pub
for key in "$@"; do
  flwr supernode register "$key" federation
done
"""
_RUN = """\
out=${1:-runs/first}
case $out in /*) ;; *) out=$PWD/$out ;; esac
[ $# -eq 0 ] || shift
settings=$(printf %s "$*" | tr '"' "'")
touch flower/begun
flwr run app federation --stream --run-config "out='$out' set=\\"$settings\\""
# Flower exits with 0 however the run ends. The server touches the lock when it has succeeded.
grep -qs '"status": "finished"' "$out/run.json" && [ "$out/.lock" -nt flower/begun ] && exit
echo "The run failed or was refused; the reason is above." >&2
exit 1
"""
_SUPERNODE = """\
config="shard='$PWD/{shard}'"
for pair in "$@"; do
  case $pair in
    share-samples=* | export-models=*) config="$config $pair" ;;
    state-dir=* | imports=* | network=*) config="$config ${{pair%%=*}}='${{pair#*=}}'" ;;
    *) echo "$pair: the keys are share-samples, export-models, state-dir, imports and network" >&2
       exit 2 ;;
  esac
done
trap 'kill $! 2>/dev/null; exit 143' INT TERM
# The SuperLink takes a minute to miss a killed node, and refuses it until then.
for attempt in $(seq 12); do
  flower-supernode --superlink {address} --root-certificates ca.crt \\
    --auth-supernode-private-key node.key --port {port} --node-config "$config" &
  wait $! && exit
  echo "The SuperNode has stopped, on attempt $attempt of 12" >&2
  sleep 10
done
exit 1
"""


def equip(federation: Path, host: str, port: int, node_ports: Sequence[int] = ()) -> list[Path]:
    """Returns the nodes' folders."""
    nodes, server = node_folders(federation), federation / SERVER
    listen, loopback, address = _addresses(host, port)
    if (server / RUN).exists():
        raise BadInputError(
            f"{federation} has its keys already, and running machines depend on them; "
            f"to replace them all, delete {server / RUN} first"
        )
    authority, certificate, key = server_credentials(host)
    write_private(server / "server.key", key)
    (server / "server.crt").write_bytes(certificate)
    (server / "nodes").mkdir(exist_ok=True)
    for folder in (server, *nodes):
        (folder / "ca.crt").write_bytes(authority)
    for number, folder in enumerate(nodes):
        private, public = node_keys()
        write_private(folder / "node.key", private)
        (server / "nodes" / f"{folder.name}.pub").write_bytes(public)
        own_port = node_ports[number] if node_ports else DEFAULT_NODE_PORT + number
        own_port += len(nodes) * (own_port == port)  # in case they share a machine
        _script(
            folder / START,
            "Starts this machine's SuperNode. Arguments go into its node config: share-samples=500",
            _SUPERNODE.format(address=address, port=own_port, shard=SHARD),
        )
    connection = _CONNECTION.format(loopback=loopback, port=port)
    _script(server / START, "Starts the SuperLink.", _SUPERLINK.format(listen=listen, port=port))
    _script(server / REGISTER, "Lets nodes in, by their public keys.", connection + _REGISTER)
    _script(
        server / RUN,
        "Runs or resumes app/experiment.yaml: run.sh [FOLDER [KEY=VALUE]...]",
        connection + _RUN,
    )
    return nodes


def instructions(federation: Path, nodes: list[Path]) -> str:
    lines = [
        f"Copy each folder of {federation} to its machine, keeping its permissions. Then:",
        "",
        f"  on the server  {SERVER}/{START}",
        f"  there, once    {SERVER}/{REGISTER}",
        *(f"  on {node.name:<11} {node.name}/{START}" for node in nodes),
        f"  on the server  {SERVER}/{RUN}",
        "",
        "Each script is a line of Flower's own, with TLS and node authentication on.",
        "Whoever reaches the port can register nodes and start apps: let only your nodes reach it.",
    ]
    return "\n".join(lines)


def _addresses(host: str, port: int) -> tuple[str, str, str]:
    """Where the server listens, where its own commands find it, and where the nodes do."""
    try:
        number = ipaddress.ip_address(host)
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?", host):
            raise BadInputError(
                f"--host {host}: give the server's name or address alone, such as fl.example.org"
            ) from None
        return "127.0.0.1" if host == "localhost" else "0.0.0.0", "127.0.0.1", f"{host}:{port}"
    if number.version == 6 or number.is_unspecified:
        raise BadInputError(f"--host {host}: give the name or IPv4 address that the nodes will use")
    own = host if number.is_loopback else "127.0.0.1"
    return host if number.is_loopback else "0.0.0.0", own, f"{host}:{port}"


def _script(path: Path, purpose: str, body: str) -> None:
    path.write_text(_OPENING.format(purpose=purpose) + body)
    path.chmod(0o755)
