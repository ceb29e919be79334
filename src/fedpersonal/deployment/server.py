"""Serving a Link over TLS. It runs on threads, so nothing outlives a killed process."""

import errno
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from logging import getLogger
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from fedpersonal.deployment.credentials import SERVER_CERTIFICATE, SERVER_KEY
from fedpersonal.deployment.garbage import Garbage
from fedpersonal.deployment.gate import Gate
from fedpersonal.deployment.link import Link
from fedpersonal.errors import BadInputError

logger = getLogger("fedpersonal")

REFRESH_SECONDS = 0.5


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except OSError as error:
        cause = "another program has it" if error.errno == errno.EADDRINUSE else error.strerror
        raise BadInputError(
            f"cannot listen on port {port}: {cause}; free it, or choose another with --port"
        ) from None


@contextmanager
def serving(
    link: Link,
    listener: socket.socket,
    keys: Path,
    secret: str = "",
    control: ASGIApp | None = None,
    files: tuple[str, str] = (SERVER_CERTIFICATE, SERVER_KEY),
) -> Iterator[None]:
    """`files` are the certificate and its key, from the folder `keys`."""
    config = uvicorn.Config(
        Gate(link, secret, control),
        ssl_certfile=keys / files[0],
        ssl_keyfile=keys / files[1],
        proxy_headers=False,  # or a header could say where a call comes from
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=60,
        timeout_graceful_shutdown=2,
    )
    config.load()  # here, where its errors are seen
    server, stopped = uvicorn.Server(config), threading.Event()
    threads = [
        threading.Thread(target=server.run, args=([listener.dup()],), daemon=True),
        threading.Thread(target=_keep_refreshing, args=(link, stopped), daemon=True),
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopped.set()
        server.should_exit = True
        listener.close()
        while threads[0].is_alive():
            link.wake()  # the calls that it holds
            threads[0].join(0.1)
        threads[1].join()


def _keep_refreshing(link: Link, stopped: threading.Event) -> None:
    said, garbage = "", Garbage()
    while not stopped.wait(REFRESH_SECONDS):
        garbage.collect_if_grown()
        try:
            link.refresh()
        except (OSError, BadInputError) as error:  # such as a full disk, which need not end a run
            if said != (said := str(error)):
                logger.warning("%s", said)
