"""What servers and nodes use of Flower's private API, which the version pin protects.

The SuperLink's app, Fleet API, state and node authentication are Flower's. Two things differ. A
message carries its content, where Flower would fetch each record by a call of its own. And a
message is offered until it is answered, so a node that was killed gets it again.
"""

import logging
import secrets
import ssl
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message, UserConfig
from flwr.app.message import make_message
from flwr.common import constant
from flwr.common.config import get_fused_config_from_dir, get_project_config
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2, run_pb2
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore import constant as core
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedpersonal.deployment.credentials import PrivateKey
from fedpersonal.errors import BadInputError, describe

OUR_APP = "fedpersonal/installed"
PULL, PUSH = "/v1/fleet/pull-messages", "/v1/fleet/push-messages"
FLEET_ROUTES = {
    PULL,
    PUSH,
    "/v1/fleet/get-run",
    "/v1/fleet/send-node-heartbeat",
    "/v1/fleet/deactivate-node",
}
CONTROL = "/v1/control/"
CONTROL_ROUTES = {
    *(CONTROL + name for name in ("start-run", "list-runs", "stream-logs", "stop-run")),
    *(CONTROL + name for name in ("register-node", "unregister-node", "list-nodes")),
}
FLOWER_HOME = "flower"
# A node counts as connected for twice this long after a heartbeat.
HEARTBEAT_SECONDS = constant.HEARTBEAT_MIN_INTERVAL
# Deadlines are kept apart from Flower's, whose TTL depends on two machines' clocks.
_FOREVER = 1e9


def to_bytes(message: Message) -> bytes:
    return bytes(message_to_proto(message).SerializeToString())


def from_bytes(content: bytes) -> Message:
    return message_from_proto(message_pb2.Message.FromString(content))


def public_bytes(key: ec.EllipticCurvePublicKey) -> bytes:
    """As a node presents its key with each call."""
    return public_key_to_bytes(key)


def with_metadata(message: Message, **changes: Any) -> Message:
    """Several of the fields have no setter."""
    metadata = copy(message.metadata)
    metadata.__dict__.update({f"_{name}": value for name, value in changes.items()})
    if message.has_error():
        return make_message(metadata, error=message.error)
    return make_message(metadata, message.content)


def read_app(folder: Path, changes: UserConfig) -> tuple[str, str, UserConfig]:
    """The names of its ServerApp and its ClientApp, and its run config."""
    try:
        parts = get_project_config(folder)["tool"]["flwr"]["app"]["components"]
        return parts["serverapp"], parts["clientapp"], get_fused_config_from_dir(folder, changes)
    except (ValueError, KeyError, OSError) as error:
        raise BadInputError(f"{folder / 'pyproject.toml'}: {describe(error)}") from None


def _is_news(record: logging.LogRecord) -> bool:
    """Flower reports an error whenever a node stops while its call is being held."""
    return "ClientDisconnect" not in record.getMessage()


class _State(InMemoryLinkState):
    on_reply: Callable[[Message], None]

    def get_message_ins(
        self, node_id: int, limit: int | None, *, run_id: int | None = None
    ) -> list[Message]:
        # A node works on one message at a time. If it asks, it has lost any that it was given.
        with self.lock:
            for message in self.message_ins_store.values():
                message.metadata.delivered_at = ""
            return super().get_message_ins(node_id, limit, run_id=run_id)

    def start_session(self, run_id: int) -> str:
        return ""  # no objects follow

    def store_message_and_object_tree(
        self, message: Message, object_tree: message_pb2.ObjectTree, session_id: str
    ) -> tuple[bool, list[str]]:
        awaited = message.metadata.reply_to_message_id in self.message_ins_store
        if stored := awaited and self.store_message_res(message) is not None:
            self.on_reply(message)
        return stored, []


class SuperLink:
    """Flower's ASGI `app`, in memory, with one run. It starts no process and listens nowhere."""

    def __init__(self, on_reply: Callable[[Message], None]) -> None:
        from flwr.superlink.main import create_app  # which a node need not import

        logging.getLogger("flwr").setLevel(logging.WARNING)  # or each message is a line
        logging.getLogger("flwr").addFilter(_is_news)
        self.app = create_app()
        self.app.state.enable_supernode_auth = True
        factory = self.app.state.linkstate_factory
        self._state = _State(factory.federation_manager, InMemoryObjectStore())
        self._state.on_reply, factory.state_instance = on_reply, self._state
        self.start_run(OUR_APP)

    def start_run(self, app: str, fab_hash: str = "") -> None:
        state, kind = self._state, core.TaskType.SERVER_APP
        self._run = state.create_run(
            app, "", fab_hash, {}, core.NOOP_FEDERATION_ID, None, constant.NOOP_FLWR_AID, kind
        )
        task = state.run_ids[self._run].run.primary_task_id or 0
        state.claim_task(task)
        state.activate_task(task)
        state.task_token_store.clear()  # or the run ends a minute after its last heartbeat

    def add_node(self) -> int:
        """Nobody can act as it until it has a key."""
        owner = constant.NOOP_FLWR_AID, constant.NOOP_ACCOUNT_NAME
        node = self._state.create_node(*owner, secrets.token_bytes(), HEARTBEAT_SECONDS)
        # Flower keeps messages only for a node that has been connected.
        self._state.activate_node(node, HEARTBEAT_SECONDS)
        self._state.deactivate_node(node)
        return node

    def set_keys(self, nodes: dict[bytes, int]) -> None:
        """A node whose key has changed is no longer connected."""
        with self._state.lock:
            for _, node in self._state.node_public_key_to_node_id.items() - nodes.items():
                self._state.deactivate_node(node)
            self._state.node_public_key_to_node_id = nodes

    def claimed_node(self, headers: Mapping[str, str]) -> int | None:
        """Whose key a call presents. Flower checks the signature afterwards."""
        with suppress(KeyError, ValueError):
            key = b64decode(headers[core.FLEET_HTTP_PUBLIC_KEY_HEADER])
            return self._state.get_node_id_by_public_key(key)
        return None

    def connected(self) -> set[int]:
        return self._state.get_nodes(self._run)

    def node_info(self, nodes: list[int]) -> list[node_pb2.NodeInfo]:
        return list(self._state.get_node_info(node_ids=nodes))

    def send(self, message: Message) -> str:
        name = secrets.token_hex(32)
        self._state.object_store.preregister(self._run, message_pb2.ObjectTree(object_id=name))
        self._state.store_message_ins(
            with_metadata(message, message_id=name, run_id=self._run, ttl=_FOREVER)
        )
        return name

    def withdraw(self, name: str) -> None:
        self._state.delete_messages({name})
        self._state.object_store.delete(name)


class FleetClient:
    """A SuperNode's calls. They raise httpx's errors, and are never repeated."""

    def __init__(self, address: str, tls: ssl.SSLContext, key: PrivateKey) -> None:
        self._key, self._node, self._ahead = key, node_pb2.Node(), 0.0
        self._client = FleetHttpClient(f"https://{address}", interceptors=[self], verify=tls)

    def identify(self, node: int, server_time: float) -> None:
        self._node, self._ahead = node_pb2.Node(node_id=node), server_time - time.monotonic()

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        """Signs the time by the server's clock, since Flower refuses one that is 5 s ahead."""
        now = datetime.fromtimestamp(time.monotonic() + self._ahead, UTC).isoformat()
        signature, key = sign_message(self._key, now.encode()), public_bytes(self._key.public_key())
        context.request.headers.update(
            {
                constant.TIMESTAMP_HEADER: now,
                core.FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(key).decode(),
                core.FLEET_HTTP_SIGNATURE_HEADER: b64encode(signature).decode(),
            }
        )
        return call_next(context)

    def heartbeat(self) -> None:
        self._client.SendNodeHeartbeat(
            heartbeat_pb2.SendNodeHeartbeatRequest(
                node=self._node, heartbeat_interval=HEARTBEAT_SECONDS
            )
        )

    def pull(self) -> Message | None:
        found = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
        return message_from_proto(found.messages_list[0]) if found.messages_list else None

    def push(self, reply: Message, request: Message) -> None:
        name, asked = secrets.token_hex(32), request.metadata
        reply = with_metadata(reply, message_id=name, created_at=asked.created_at, ttl=asked.ttl)
        self._client.PushMessages(
            fleet_pb2.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(reply)],
                message_object_trees=[message_pb2.ObjectTree(object_id=name)],
            )
        )

    def other_app(self, run_id: int) -> str | None:
        """The name of the run's app, unless it is the installed one, which has no code to send."""
        run = self._client.GetRun(run_pb2.GetRunRequest(node=self._node, run_id=run_id)).run
        return None if (run.fab_id, run.fab_hash) == (OUR_APP, "") else run.fab_id or "unnamed"

    def close(self, taking_leave: bool) -> None:
        with suppress(httpx.HTTPError):
            if taking_leave:
                node = self._node.node_id
                self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node))
        self._client.close()
