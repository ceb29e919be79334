"""What the server's port answers. A route that is not listed here is refused.

Flower's Control API, which starts apps and registers nodes, is for the organizer alone. Its Runtime
API is refused to everybody.
"""

import asyncio
import hmac
import ipaddress
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fedpersonal.deployment import flower
from fedpersonal.deployment.greeting import HOLD_SECONDS, JOIN, Greeting, Welcome
from fedpersonal.deployment.link import Link
from fedpersonal.errors import BadInputError

NODES, EXCHANGE = "/fedpersonal/organizer/nodes", "/fedpersonal/organizer/exchange"
# Of a call that carries no message.
MAX_BYTES = 2**16
_NOT_THE_OWNER = (
    "`flwr` works only on the server's own machine, with FLWR_HOME set to the folder "
    f"`{flower.FLOWER_HOME}` beside its start.sh"
)


class Gate:
    """Without a `secret`, the organizer is this process, and no caller can act as it."""

    def __init__(self, link: Link, secret: str = "", control: ASGIApp | None = None) -> None:
        self._control = control
        self._link, self._secret, self._ours = link, secret, _our_routes(link)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = await self._choose(Request(scope), scope["path"])
        await app(scope, receive, send)

    async def _choose(self, request: Request, path: str) -> ASGIApp:
        if path in (NODES, EXCHANGE) and self._is_organizer(request):
            return self._ours
        if self._control and path in flower.CONTROL_ROUTES:
            if self._is_organizer(request):
                return self._control
            return _refusal(HTTPStatus.FORBIDDEN, _NOT_THE_OWNER)
        if request.method != "POST" or path not in (JOIN, *flower.FLEET_ROUTES):
            return _refusal(HTTPStatus.FORBIDDEN, "this port serves only fedpersonal's own nodes")
        node = self._link.superlink.claimed_node(request.headers)
        if node is None and path != JOIN:
            return _refusal(HTTPStatus.UNAUTHORIZED, "this key is not known")
        if path != flower.PUSH and not _is_small(request):
            return _refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "this call is too long")
        if node is None or path == JOIN:
            return self._ours
        if path == flower.PULL:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(self._link.news_for(node)), HOLD_SECONDS)
            if self._link.ending:
                self._link.told.add(node)
                return JSONResponse(self._link.ending.model_dump(), HTTPStatus.GONE)
        return self._link.superlink.app

    def _is_organizer(self, request: Request) -> bool:
        """The address alone would admit this machine's other users, and whoever a proxy relays."""
        local = request.client and ipaddress.ip_address(request.client.host).is_loopback
        shown = request.headers.get("authorization", "").encode()
        return bool(
            local and self._secret and hmac.compare_digest(shown, f"Bearer {self._secret}".encode())
        )


def _is_small(request: Request) -> bool:
    chunked = "transfer-encoding" in request.headers
    return not chunked and int(request.headers.get("content-length", 0)) <= MAX_BYTES


def _refusal(status: HTTPStatus, reason: str) -> Response:
    return JSONResponse({"detail": reason}, status)


def _our_routes(link: Link) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.post(JOIN)
    def join(greeting: Greeting) -> Welcome:
        try:
            welcome = link.admit(greeting)
        except BadInputError as error:
            raise HTTPException(HTTPStatus.CONFLICT, str(error)) from None
        if welcome is None:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "this key is not known")
        return welcome

    @app.post(NODES)
    def nodes() -> list[int]:
        return link.present()

    @app.post(EXCHANGE)
    async def exchange(request: Request) -> Response:
        reply = asyncio.wrap_future(link.send(flower.from_bytes(await request.body())))
        hung_up = asyncio.ensure_future(request.receive())
        try:
            either: list[asyncio.Future[Any]] = [reply, hung_up]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return Response(flower.to_bytes(reply.result()) if reply.done() else b"")
        finally:
            reply.cancel()
            hung_up.cancel()

    return app
