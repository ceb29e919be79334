"""The client side: message handlers, and each method's work for one user."""

from fedpersonal.clients.plugin import UserData, serve

__all__ = ["UserData", "serve"]
