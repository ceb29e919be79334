"""A server and sites on threads of this process, which talk over real TLS connections."""

import threading
import time
from concurrent.futures import Future

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpersonal.deployment.invitations import read_invitation
from fedpersonal.deployment.site import serve

HOST = "127.0.0.1"


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def in_background(function, *arguments, **keywords):
    outcome = Future()

    def work():
        try:
            outcome.set_result(function(*arguments, **keywords))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome


def echo(before=lambda text: None):
    """It answers with its site's name and what it was sent."""
    app = ClientApp()

    @app.query()
    def answer(message, context):
        before(text := message.content["config"]["text"])
        own = ConfigRecord({"text": text, "site": context.node_config["name"]})
        return Message(RecordDict({"config": own}), reply_to=message)

    return app


def join(organizer, name, folder, app=None, **changes):
    invitation = read_invitation(organizer.invitations[name]).model_copy(update=changes)
    return in_background(serve, invitation, folder, app or echo(), {"name": name})


def ask(grid, text="hello", timeout=60):
    """By node, the name of the site that answered, or the error."""
    content = RecordDict({"config": ConfigRecord({"text": text})})
    sent = [Message(content, node, "query") for node in grid.get_node_ids()]
    replies = {
        r.metadata.reply_to_message_id: r for r in grid.send_and_receive(sent, timeout=timeout)
    }
    found = {}
    for message in sent:
        reply, node = replies[message.metadata.message_id], message.metadata.dst_node_id
        assert reply.has_error() or reply.content["config"]["text"] == text
        found[node] = reply.error if reply.has_error() else reply.content["config"]["site"]
    return found
