"""Apart from its test, so that a new process can import it."""

import os
import signal
from pathlib import Path

from helpers import run


def run_until_killed(folder, settings, syncs):
    """Every write ends in a sync. At the given one, the file is cut short and the process dies."""
    left, sync = iter(range(syncs)), os.fsync

    def dying(descriptor):
        if next(left, None) is None:
            path = Path(f"/proc/self/fd/{descriptor}").resolve()
            if path.is_file():
                os.ftruncate(descriptor, max(path.stat().st_size - 20, 0))
            os.kill(os.getpid(), signal.SIGKILL)
        sync(descriptor)

    os.fsync = dying
    run(folder, *settings)
