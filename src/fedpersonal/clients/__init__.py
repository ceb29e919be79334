"""The client side: the handlers with which a node serves any method."""

from fedpersonal.clients.plugin import serve
from fedpersonal.datasets.in_memory import UserData

__all__ = ["UserData", "serve"]
