"""docs/adding-a-method.md, followed to the letter."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TINY, as_flags, saved_tensors

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_pages_method_runs(tmp_path):
    package = shutil.copytree(ROOT / "src/fedpersonal", tmp_path / "fedpersonal")
    page = (ROOT / "docs/adding-a-method.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+\.py)[^\n]*\n(.*?)```", page, re.DOTALL):
        with (package / name).open("a") as file:
            file.write(code)
    keys = [*TINY, "methods=[{name: signs, step: 0.25}]", "rounds=1"]
    command = [
        sys.executable,
        "-m",
        "fedpersonal",
        "run",
        *as_flags(keys),
        "--out",
        tmp_path / "run",
    ]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    (bias,) = (
        t for name, t in saved_tensors(tmp_path / "run").items() if "classifier.2.bias" in name
    )
    assert set(bias.abs().tolist()) == {0.25}
