"""A systemd unit that starts again what this process is doing."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from fedpersonal.deployment.files import CONNECTION
from fedpersonal.storage import replace_file

UNIT = f"{CONNECTION}/fedpersonal.service"

_TEXT = """\
# To start this at boot, copy it to /etc/systemd/system and enable it.
[Unit]
Description=fedpersonal {side}
Wants=network-online.target
After=network-online.target

[Service]
User={user}
ExecStart={command}
Restart=on-failure
RestartSec=10
# 130 is a stop that was asked for. 2 is bad input, which starting again would not mend.
SuccessExitStatus=130
RestartPreventExitStatus=2

[Install]
WantedBy=multi-user.target
"""


def write_unit(folder: Path, side: str, arguments: Sequence[str]) -> Path:
    """It runs fedpersonal with these arguments, as this user and in this working directory."""
    # `WorkingDirectory` and a program's own path cannot be quoted, but arguments can.
    words = ["-c", 'cd "$0" && exec "$@"', str(Path.cwd()), sys.executable, "-m", "fedpersonal"]
    command = " ".join(["/bin/sh", *map(_quoted, [*words, *arguments])])
    (folder / CONNECTION).mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_file(folder / UNIT, _TEXT.format(side=side, user=os.getuid(), command=command))
    return folder / UNIT


def _quoted(word: str) -> str:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\x%02x" % found[0][0], os.fsencode(word))
    return '"' + escaped.decode().replace("%", "%%").replace("$", "$$") + '"'
