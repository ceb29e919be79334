"""Methods that pool all training rows, through the same messages and consent as any borrowing."""

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedpersonal import errands
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.errands import Errand
from fedpersonal.errors import RunFailedError
from fedpersonal.learning.learner import Tensors
from fedpersonal.schema import Role
from fedpersonal.strategies.courier import Task, packed_bytes
from fedpersonal.strategies.personal import Account, PersonalStrategy
from fedpersonal.strategies.roster import Roster


class Pooled(PersonalStrategy[PersonalSettings]):
    """The first training user with consent receives the pool, and trains the model for all."""

    def begin(
        self, grid: Grid, roster: Roster, config: ConfigRecord, weights: Tensors, timeout: float
    ) -> None:
        super().begin(grid, roster, config, weights, timeout)
        self.courier.check_room(packed_bytes(weights))
        everyone = roster.users[Role.TRAINING]
        keeper = next((u for u in everyone if roster.host(u) in roster.sharing_nodes), None)
        if keeper is None:
            raise RunFailedError(f"{self.settings.label}: no node allows sharing samples")
        account = self.accounts[keeper] = Account()
        self.relay({keeper: {u: list(range(roster.about(u).train_rows)) for u in everyone}})
        task = Task(Errand(user=keeper, parts=account.parts), weights)
        ((receipt, self.shared),) = self.courier.send(errands.POOL, [task])
        account.parts = 0
        if reason := receipt.error or receipt.note:
            raise RunFailedError(f"{self.settings.label}: {keeper} trained no model: {reason}")
