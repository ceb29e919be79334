"""An organizer and its sites in one thread, with the bytes of every message on record."""

import copy
import logging
import random
from concurrent.futures import Future
from contextlib import contextmanager

import torch
from fitting.making import write
from flwr.app import Context, RecordDict

from fedpersonal.deployment.flower import to_bytes
from fedpersonal.runtime.grid import FutureGrid
from fedpersonal.sites.choices import Choices
from fedpersonal.sites.grid import SitesGrid
from fedpersonal.sites.site import Site, SiteData, SiteStopped, kind_of
from fedpersonal.sites.terms import Terms
from fedpersonal.sites.training import train
from fedpersonal.storage import digest, load_tensors

HEADER = ["person", "hours", "colour", "answer"]
COLUMNS = {"user": "person", "label": "answer"}
FLOORS = ["methods=[]"]
NETWORK = ["model=mlp", "rounds=3", "users_per_round=3", "evaluation.every=1"]
NETWORK += ["methods.local.epochs=1"]


def rows(seed, users=("patient-ann", "1"), each=30):
    """Each user has a threshold of its own."""
    draw = random.Random(seed)
    return [
        [user, f"{hours:.2f}", draw.choice(["red", "blue"]), "yes" if hours > 4 + at else "no"]
        for at, user in enumerate(users, seed)
        for hours in (draw.uniform(0, 12) for _ in range(each))
    ]


def tables(folder, names=("north", "south")):
    return {name: write(folder / f"{name}.csv", rows(at), HEADER) for at, name in enumerate(names)}


def models(folder):
    """The kept ones, as bytes of their tensors."""
    files = sorted((folder / "models" / "selected").glob("*.safetensors"))
    assert files
    return {
        (file.name, name): tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        for file in files
        for name, tensor in load_tensors(file, "")[0].items()
    }


@contextmanager
def _unlogged():
    """A site logs on its own machine."""
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


class Together(FutureGrid):
    """`before` and `after` get a site's name and a message. `on_stop` gets its name and error."""

    def __init__(self, folder, files, settings=FLOORS, columns=COLUMNS, **choices):
        super().__init__()
        self.folder, self.files, self.choices = folder, files, choices
        self.terms = Terms.of(columns, None, settings)
        self.names = dict(zip(random.sample(range(10, 10**6), len(files)), files, strict=True))
        self.sites, self.replies, self.kinds, self.sent = {}, [], [], b""
        for name in files:
            self.start(name)

    def start(self, name):
        """Again, with nothing but what is on its disk."""
        data = SiteData(name, self.terms, Choices(self.files[name], **self.choices.get(name, {})))
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        self.sites[name] = Site(data, self.folder / name, digest(data.digest))

    def run(self):
        train(self.folder / "server", self.terms, SitesGrid(self, self.names))
        return self

    def before(self, name, message):
        pass

    def after(self, name, message):
        """If it returns True, the reply is lost and the message comes again."""

    def on_stop(self, name, error):
        raise error

    def get_node_ids(self):
        return list(self.names)

    def deliver(self, message):
        node = message.metadata.dst_node_id
        name, context = self.names[node], Context(1, node, {}, RecordDict(), {})
        self.kinds.append(kind_of(message))
        self.before(name, message := copy.deepcopy(message))
        try:
            with _unlogged():
                reply = self.sites[name].app(message, context)
        except SiteStopped as stop:
            self.on_stop(name, stop.__cause__)
            return self.deliver(message)
        self.sent += to_bytes(message) + to_bytes(reply)
        self.replies.append(reply.content)
        if self.after(name, message):
            return self.deliver(message)
        done = Future()
        done.set_result(reply)
        return done
