"""Methods that pool all training rows, through the same messages and consent as any borrowing."""

from fedpersonal import errands
from fedpersonal.config.personal import PersonalSettings
from fedpersonal.errands import Errand
from fedpersonal.errors import RunFailedError
from fedpersonal.schema import Role
from fedpersonal.strategies.courier import Task, packed_bytes
from fedpersonal.strategies.personal import Account, PersonalStrategy


class Pooled(PersonalStrategy[PersonalSettings]):
    """The first training user with consent receives the pool, and trains the model for all."""

    def prepare(self) -> None:
        roster = self.roster
        self.courier.check_room(packed_bytes(self.shared))
        everyone = roster.users[Role.TRAINING]
        keeper = next((u for u in everyone if roster.host(u) in roster.sharing_nodes), None)
        if keeper is None:
            raise RunFailedError(f"{self.settings.label}: no node allows sharing samples")
        account = self.accounts[keeper] = Account()
        self.relay({keeper: {u: list(range(roster.about(u).train_rows)) for u in everyone}})
        task = Task(Errand(user=keeper, parts=account.parts), self.shared, check=self.check_model)
        ((receipt, self.shared),) = self.courier.send(errands.POOL, [task])
        account.parts = 0
        if reason := receipt.error or receipt.note:
            raise RunFailedError(f"{self.settings.label}: {keeper} trained no model: {reason}")
