"""Our own switches, against a mocked launcher: nothing is started here."""

import json
import os
import subprocess
import sys

import pytest
from helpers import TINY, as_flags

MOCKED_RUN = """
import json, os, sys
from pathlib import Path

import ray  # first, as the worst case: it has read its switches before we could set them

def init(**arguments):
    from flwr.supercore import telemetry
    from ray._private import ray_constants

    print(json.dumps({
        "arguments": arguments,
        "environment": dict(os.environ),
        "bootstrap": Path("~/ray_bootstrap_config.yaml").expanduser().read_text(),
        "leaves loopback": ray_constants.ENABLE_RAY_CLUSTER,
        "packages the folder under uv": ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV,
        "flower telemetry": telemetry.FLWR_TELEMETRY_ENABLED,
    }))
    raise KeyboardInterrupt

ray.init = init
from fedpersonal.cli import main
try:
    main()
finally:
    print(json.dumps(os.environ["HOME"]))
"""


@pytest.mark.slow
def test_the_command_sets_every_switch_itself(tmp_path):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "FLWR_", "FEDPERSONAL_"))
    }
    environment |= {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "1", "RAY_ADDRESS": "auto"}
    flags = as_flags([*TINY, "runtime={engine: ray, workers: 1}"])
    command = [sys.executable, "-c", MOCKED_RUN, "run", *flags]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 130, done.stderr
    seen, home_afterwards = map(json.loads, done.stdout.splitlines()[-2:])

    expected = {
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "FEDPERSONAL_DATA": str(tmp_path / ".cache/fedpersonal"),
    }
    assert {name: seen["environment"].get(name) for name in expected} == expected
    assert (seen["bootstrap"], seen["leaves loopback"], seen["flower telemetry"]) == (
        "{}\n",
        False,
        "0",
    )
    assert seen["packages the folder under uv"] is False
    arguments = seen["arguments"]
    assert (arguments["address"], arguments["include_dashboard"]) == ("local", False)
    assert arguments["num_cpus"] == 1
    private_home = seen["environment"]["HOME"]
    assert private_home != home_afterwards == str(tmp_path)
    assert not os.access(private_home, os.F_OK)
