"""The one ClientApp."""

from flwr.clientapp import ClientApp

from fedpersonal.clients.handlers import add_handlers
from fedpersonal.clients.node_factory import open_node

app = ClientApp()
add_handlers(app, open_node)
