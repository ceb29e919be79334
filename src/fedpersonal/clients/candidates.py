"""What a node keeps of a fit's trials until the blend: users' models and validation outputs."""

from contextlib import suppress

from torch import Tensor

from fedpersonal import protocol
from fedpersonal.clients.store import Store
from fedpersonal.core.tensors import Tensors
from fedpersonal.storage import digest, storable

# Of one user's validation outputs, its latest rows are kept up to so many values.
MAX_OUTPUTS = 2**17


class Candidates(Store):
    """Under one tag for all trials of a fit's seed. A trial is known by its number."""

    prefix = "fedpersonal candidates/"

    def tag_of(self, request: protocol.Request) -> str:
        return digest(f"candidates {request.run.partition('/')[0]} {request.seed}")

    def keep_outputs(
        self, trial: int, user: str, outputs: Tensor, deviations: Tensor | None = None
    ) -> None:
        rows = slice(-max(MAX_OUTPUTS // outputs.shape[-1], 1), None)
        given = {"outputs": outputs} | ({} if deviations is None else {"deviations": deviations})
        self.put(
            f"validation {trial}", user, {name: own[rows].float() for name, own in given.items()}
        )

    def keep_candidate(self, trial: int, user: str, personal: Tensors) -> None:
        self.put(f"model {trial}", user, personal)

    def model(self, trial: int, user: str) -> Tensors:
        return self.get(f"model {trial}", user)

    def holds(self, trial: int, user: str, validated: bool) -> bool:
        return self.has(f"model {trial}", user) and (
            not validated or self.has(f"validation {trial}", user)
        )

    def validation(self, trial: int, user: str) -> Tensors | None:
        """None where the user has no model of that trial."""
        if not self.has(f"model {trial}", user):
            return None
        with suppress(LookupError):
            return storable(self.get(f"validation {trial}", user))
        return {}
