"""A node's connection to its server, and what each way of losing it means."""

import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http import HTTPStatus

import httpx
from flwr.app import Message

from fedpersonal.deployment.credentials import PrivateKey
from fedpersonal.deployment.flower import HEARTBEAT_SECONDS, FleetClient, public_bytes
from fedpersonal.deployment.garbage import Garbage
from fedpersonal.deployment.greeting import JOIN, Ending, Greeting, Welcome
from fedpersonal.deployment.invitations import Invitation
from fedpersonal.errors import BadInputError, one_line

MIN_PAUSE, MAX_PAUSE = 0.1, 2.0
# OpenSSL's codes for a certificate that is not valid yet, or no longer.
_OUT_OF_DATE = 9, 10


class Connection:
    """`say` is told what the connection's state is, perhaps the same thing many times."""

    def __init__(self, invitation: Invitation, key: PrivateKey, say: Callable[[str], None]) -> None:
        try:
            tls = ssl.create_default_context(cadata=invitation.authority or "none")
        except (ssl.SSLError, TypeError):
            raise BadInputError("the server's certificate is damaged; get a new copy") from None
        self._address, self._say = invitation.address, say
        self._greeting = Greeting(
            key=public_bytes(key.public_key()).decode(),
            **invitation.model_dump(include={"site", "secret", "settings"}),
        )
        self._http = httpx.Client(base_url=f"https://{self._address}", verify=tls, timeout=10)
        self.fleet = FleetClient(self._address, tls, key)

    def serve(
        self, answer: Callable[[Message], Message], patience: Callable[[], float]
    ) -> Ending | None:
        """Until the server says that the run is over, or is silent for `patience` seconds."""
        pause, reached, garbage, lost = MIN_PAUSE, False, Garbage(), time.monotonic()
        try:
            while True:
                try:
                    self._greet()
                    reached = True
                    with self._heartbeats():
                        while True:
                            if message := self.fleet.pull():
                                self.fleet.push(answer(message), message)
                                garbage.collect_if_grown()
                            pause = MIN_PAUSE
                except httpx.HTTPStatusError as error:
                    if error.response.status_code == HTTPStatus.GONE:
                        return Ending.model_validate_json(error.response.content)
                    self._on_refusal(error)
                except httpx.TransportError as error:
                    lost, reached = time.monotonic() if reached else lost, False
                    self._on_failure(error)
                    if time.monotonic() - lost > patience():
                        return None
                time.sleep(pause)
                pause = min(2 * pause, MAX_PAUSE)
        finally:
            self._http.close()
            self.fleet.close(taking_leave=reached)

    def _greet(self) -> None:
        response = self._http.post(JOIN, json=self._greeting.model_dump()).raise_for_status()
        welcome = Welcome.model_validate_json(response.content)
        self.fleet.identify(welcome.node, welcome.time)
        self.fleet.heartbeat()
        self._say(f"Connected to {self._address}")

    @contextmanager
    def _heartbeats(self) -> Iterator[None]:
        def beat() -> None:
            while not stopped.wait(HEARTBEAT_SECONDS / 2):
                with suppress(httpx.HTTPError, RuntimeError):  # the main thread will meet it too
                    self.fleet.heartbeat()

        stopped = threading.Event()
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def _on_refusal(self, error: httpx.HTTPStatusError) -> None:
        """Any other refusal, as from a server that has restarted, a new greeting mends."""
        status, greeted = error.response.status_code, error.request.url.path == JOIN
        if greeted and status == HTTPStatus.CONFLICT:
            raise BadInputError(one_line(str(error.response.json()["detail"])))
        if greeted and status == HTTPStatus.NOT_FOUND:
            raise BadInputError(
                f"the server at {self._address} is Flower's own, which sends its nodes code to "
                "run; its folder must be written again, by `fedpersonal deploy --keep-keys`"
            )
        if greeted and status == HTTPStatus.UNAUTHORIZED:
            self._say("The server does not know this node's key; waiting for its register.sh")
        elif status != HTTPStatus.UNAUTHORIZED:
            self._say(f"{self._address} answers with HTTP status {status}; trying again")

    def _on_failure(self, error: httpx.TransportError) -> None:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if not isinstance(cause, ssl.SSLCertVerificationError):
            self._say(
                f"No answer from {self._address} ({str(error) or type(error).__name__}); trying "
                "again. If the server is running, check that address, and that its port is open"
            )
        elif cause.verify_code in _OUT_OF_DATE:
            self._say(
                f"The server's certificate is not valid on this machine's date, "
                f"{datetime.now(UTC):%F}; trying again. Set the clock if that is wrong, or else "
                "ask the organizer to start the server again"
            )
        else:
            raise BadInputError(
                f"{self._address} is not the server that this node was set up for "
                f"({cause.verify_message}); check the address, or ask the organizer for new files"
            )
