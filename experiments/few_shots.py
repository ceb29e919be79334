"""What federation adds with few rows, from a finished run of cifar100-dinov2.yaml.

Each unseen user personalizes for one epoch on 1 or 2 images of each of its classes, and is scored
on its other images. Then each user who keeps the shared labels personalizes on its support set
without one of its classes, each in turn, and is scored on the query images of that class and on
those of its other classes.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev

import torch

from fedpersonal import records
from fedpersonal.clients.node_factory import node_of
from fedpersonal.config.experiment import Trial
from fedpersonal.config.files import read_experiment
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.learner import Learner
from fedpersonal.datasets import Role, User
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.methods import Client
from fedpersonal.methods.exchange import CohortMethod
from fedpersonal.models.factory import personal_network, personal_weights
from fedpersonal.storage import load_tensors, model_file

COLUMNS = ["Method", "Zeta", "1 image", "2 images", "Class not shown", "Its other classes"]


class Adapting:
    def __init__(self, trial: Trial, folder: Path) -> None:
        dataset = load_dataset(trial.job.dataset, trial.seed)
        self.node, self.method = node_of(dataset, trial.job), trial.method
        file = folder / records.MODELS / trial.name / model_file(None)
        self.shared = load_tensors(file, "")[0] if trial.rounds else {}
        self.network = personal_network(
            self.node.network, self.node.schema, self.method.architecture
        )
        agreeing = load_dataset(trial.job.dataset.model_copy(update={"zeta": 1.0}), trial.seed)
        unseen = {u.id: at for at, u in enumerate(dataset.users) if u.role is Role.UNSEEN}
        self.users = {name: self.node.load_user(name) for name in unseen}
        self.agreeing = [
            user
            for name, user in self.users.items()
            if user.held_out.targets.equal(agreeing.load(unseen[name]).held_out.targets)
        ]

    def right(self, train: Examples, test: Examples) -> torch.Tensor:
        schema, rows = self.node.schema, TrainRows(train, len(train))
        learner, generator = (
            Learner(self.node.network, schema.task),
            torch.Generator().manual_seed(0),
        )
        client = Client(learner, learner.working_copy(self.shared), rows, generator, schema)
        own = personal_weights(self.network, self.shared, next(self.method.personalize(client)))
        outputs = Learner(self.network, schema.task).predict(own, test.inputs)
        return (outputs.argmax(1) == test.targets).float()

    def with_shots(self, user: User, shots: int) -> float:
        rows = Examples.joined([user.train.all, user.held_out])
        earlier = (rows.targets[:, None] == rows.targets).tril(-1).sum(1)
        return float(self.right(rows[earlier < shots], rows[earlier >= shots]).mean())

    def without_a_class(self, user: User) -> Iterator[tuple[float, float]]:
        train, test = user.train.all, user.held_out
        for label in test.targets.unique():
            right, of_class = self.right(train[train.targets != label], test), test.targets == label
            yield float(right[of_class].mean()), float(right[~of_class].mean())


def percent(scores: list[float]) -> str:
    """The mean over users, with its standard error."""
    return f"{100 * fmean(scores):.1f} ± {100 * stdev(scores) / len(scores) ** 0.5:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, lines = parser.parse_args().folder, []
    for trial in read_experiment(folder / records.CONFIG).trials:
        if isinstance(trial.method, CohortMethod) or (
            trial.method.uses_network and not trial.rounds
        ):
            continue
        own = Adapting(trial, folder)
        scores = [[own.with_shots(user, shots) for user in own.users.values()] for shots in (1, 2)]
        by_user = [map(fmean, zip(*own.without_a_class(u), strict=True)) for u in own.agreeing]
        scores += map(list, zip(*by_user, strict=True))
        lines.append([trial.method.label, f"{trial.job.dataset.zeta:g}", *map(percent, scores)])
    print(
        *(f"| {' | '.join(line)} |" for line in [COLUMNS, ["---"] * 2 + ["---:"] * 4, *lines]),
        sep="\n",
    )


if __name__ == "__main__":
    main()
