"""The organizer's side of a run among invited sites."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedpersonal.deployment.addresses import DEFAULT_PORT, listening_address
from fedpersonal.deployment.credentials import renew_certificate
from fedpersonal.deployment.files import CONNECTION, occupied
from fedpersonal.deployment.greeting import Ending
from fedpersonal.deployment.grids import LinkGrid
from fedpersonal.deployment.invitations import PublicSettings, Sites, check_names, invitation_path
from fedpersonal.deployment.link import Link
from fedpersonal.deployment.server import listen, serving
from fedpersonal.deployment.status import Status

PARTING_SECONDS = 10


class Organizer:
    """`sites` has each site's name by its node id in `grid`."""

    def __init__(self, link: Link, folder: Path) -> None:
        self.link, self.grid = link, LinkGrid(link)
        self.sites = {node: name for name, node in link.nodes.items()}
        self.invitations = {name: invitation_path(folder, name) for name in link.nodes}

    def report(self, progress: str) -> None:
        """For `fedpersonal status`. It costs nothing, so call it as often as you like."""
        self.link.status.progress = progress

    def end(self, error: str = "") -> None:
        """Tells the sites that the run is over. They see the `error`, and fail with it."""
        link = self.link
        if link.ending:
            return
        link.ending, link.status.state = Ending(error=error), "failed" if error else "finished"
        link.wake()
        deadline = time.monotonic() + PARTING_SECONDS
        while link.superlink.connected() - link.told and time.monotonic() < deadline:
            time.sleep(0.05)
        link.refresh()


@contextmanager
def organize(
    folder: Path,
    sites: Sequence[str],
    host: str,
    port: int = DEFAULT_PORT,
    settings: PublicSettings | None = None,
    waits_for_all: bool = True,
) -> Iterator[Organizer]:
    """Writes the invitations and serves the sites. Port 0 takes any that is free.

    Leaving the block ends the run for the sites. After Ctrl-C or a kill they wait instead, and
    reconnect when this is called again on the same folder.
    """
    check_names(sites)
    own = listening_address(host, "--address")
    with occupied(folder), listen(own, port) as listener:
        address, keys = f"{host}:{listener.getsockname()[1]}", folder / CONNECTION
        Sites(folder).invite(sites, address, renew_certificate(keys, host), settings or {})
        link = Link(folder, Status(title=f"Server at {address}"), sites, settings, waits_for_all)
        organizer = Organizer(link, folder)
        with serving(link, listener, keys):
            try:
                yield organizer
            except Exception:
                organizer.end("the organizer has the reason")  # which may be another site's affair
                raise
            organizer.end()
