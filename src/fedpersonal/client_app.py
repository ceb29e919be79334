"""The one ClientApp."""

from flwr.clientapp import ClientApp

from fedpersonal.clients.handlers import add_handlers
from fedpersonal.clients.simulation import open_simulated_node

app = ClientApp()
add_handlers(app, open_simulated_node)
