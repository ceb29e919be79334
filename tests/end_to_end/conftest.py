import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


class Processes:
    """Finds the processes that a test started, however far they detach, by a variable."""

    def __init__(self):
        self.mark = uuid.uuid4().hex
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        # Ray overwrites its workers' environment with their title, unless told not to.
        self.environment = os.environ | {"TEST_MARK": self.mark, "PATH": path, "SPT_NOENV": "1"}

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def end(self):
        for process in self.alive():
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture(scope="module")
def processes():
    started = Processes()
    yield started
    started.end()
