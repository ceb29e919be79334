"""What a server and a node say to each other besides Flower's messages."""

from flwr.app import Message
from pydantic import BaseModel

from fedpersonal.deployment.invitations import VERSION, PublicSettings

# Any two versions must agree on this route and on `Greeting`, to tell that they differ.
JOIN = "/fedpersonal/join"
# The server holds a node's call this long if it has nothing to send.
HOLD_SECONDS = 20


class Greeting(BaseModel):
    """A node sends it whenever it connects. A registered node has no invitation to show."""

    key: str
    version: str = VERSION
    site: str = ""
    secret: str = ""
    settings: PublicSettings = {}


class Welcome(BaseModel):
    node: int
    time: float


class Ending(BaseModel):
    error: str = ""


def summary(message: Message, kind: str = "") -> str:
    number, kind = message.metadata.group_id, kind or message.metadata.message_type
    return kind + f", round {number}" * (number not in ("", "0"))
