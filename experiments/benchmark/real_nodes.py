"""One app on three real nodes, with TLS and authentication: ours, or Flower's stock programs."""

import os
import sys
from pathlib import Path

from benchmark.workloads import SETTINGS
from fedpersonal.config.experiment import Experiment
from fedpersonal.deployment.machines import REGISTER, RUN, START
from fedpersonal.deployment.rehearsal import HOST, Rehearsal, free_port

NODES = 3

_SUPERLINK = """\
exec flower-superlink --host {host} --port {port} --enable-supernode-auth \\
  --ssl-ca-certfile ca.crt --ssl-certfile server.crt --ssl-keyfile server.key
"""
_REGISTER = """\
until flwr supernode list real; do sleep 1; done
for key in nodes/*.pub; do flwr supernode register "$key" real; done
"""
_RUN = """flwr run app real --stream --run-config "out='$1'"\n"""
_SUPERNODE = """\
exec flower-supernode --superlink {host}:{port} --root-certificates ca.crt --port {own} \\
  --auth-supernode-private-key node.key --node-config "shard='$PWD/shard.safetensors'"
"""
_CONNECTION = """\
[superlink]
default = "real"
[superlink.real]
address = "{host}:{port}"
root-certificates = '{server}/ca.crt'
"""


def use_stock_programs(rehearsal: Rehearsal) -> None:
    server, where = rehearsal.server, {"host": HOST, "port": rehearsal.port}
    scripts = {server / START: _SUPERLINK, server / REGISTER: _REGISTER, server / RUN: _RUN}
    for path, text in (scripts | {node / START: _SUPERNODE for node in rehearsal.nodes}).items():
        path.write_text('set -e; cd "$(dirname "$0")"\n' + text.format(own=free_port(), **where))
    (home := Path(os.environ["FLWR_HOME"])).mkdir(exist_ok=True)
    (home / "config.toml").write_text(_CONNECTION.format(server=server, **where))


def main(contender: str, workload: str, out: str) -> None:
    rehearsal = Rehearsal(Experiment.parse(SETTINGS[workload]), NODES, Path.cwd() / "federation")
    if contender == "stock-supernodes":
        use_stock_programs(rehearsal)
    with rehearsal.running():
        rehearsal.start(rehearsal.server / RUN, [out], logged=False).wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
