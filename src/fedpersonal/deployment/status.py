"""What a running server or node says of itself, for `fedpersonal status`."""

from pathlib import Path
from typing import Literal

from fedpersonal.deployment.files import CONNECTION, Stored, is_occupied
from fedpersonal.errors import one_line

STATUS = f"{CONNECTION}/status.json"


class Status(Stored):
    title: str
    state: Literal["running", "finished", "failed"] = "running"
    progress: str = ""
    last_message: str = ""
    sites: dict[str, str] = {}


def describe_status(folder: Path) -> list[str]:
    status = Status.read(folder / STATUS, "give the folder of a server or node that has started")
    running = is_occupied(folder)
    stopped = "not running; start it again with the same command, and it goes on"
    lines = [
        f"{status.title}: {stopped if status.state == 'running' and not running else status.state}",
        f"Progress: {status.progress}" * bool(status.progress),
        f"Last message: {status.last_message}" * bool(status.last_message),
    ]
    sites = status.sites if running else {}
    width = max(map(len, sites), default=0)
    return [one_line(line) for line in lines if line] + [
        f"  {name:<{width}}  {state}" for name, state in sites.items()
    ]
