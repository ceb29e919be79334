"""Flower puts only an app's root on the import path, and the package is under src/."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "src"))

from fedpersonal.client_app import app as client_app
from fedpersonal.server_app import app_in

server_app = app_in(Path(__file__).parent)

__all__ = ["client_app", "server_app"]
