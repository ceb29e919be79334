"""A Grid whose nodes all run in this process."""

import copy
from concurrent.futures import Future

from flwr.app import Message, UserConfig
from flwr.clientapp import ClientApp

from fedpersonal.runtime.grid import NodeHost, SimulatedGrid


class InlineGrid(SimulatedGrid):
    def __init__(self, app: ClientApp, nodes: int, config: UserConfig | None = None) -> None:
        super().__init__(nodes)
        self._host = NodeHost(app, nodes, config)

    def deliver(self, message: Message) -> Future[Message]:
        reply: Future[Message] = Future()
        # A copy, as over a wire: messages may share records, and a node may change its own.
        reply.set_result(self._host.answer(copy.deepcopy(message)))
        return reply
