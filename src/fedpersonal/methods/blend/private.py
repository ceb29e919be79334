"""The blend of a private fit. It sends nothing: each user's own validation rows decide."""

from statistics import NormalDist

import torch

from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.blend.method import COVERAGE, MIN_SHARE, Blend
from fedpersonal.methods.exchange import Cohort, Federation
from fedpersonal.privacy.settings import PrivacySettings

# In log likelihood: what a user's rows must show against the candidate that is usually best.
DOUBT = 3.0
# `adapt` keeps the shares that were chosen with so many train rows.
ENOUGH_ROWS = 20.0


class PrivateBlend(Blend):
    """Bayesian model averaging, with a prior that favours the candidate at the place `usual`."""

    usual: int

    def why_no_epsilon(self, privacy: PrivacySettings) -> str | None:
        return None

    def prepare(self, federation: Federation, shared: Tensors) -> Tensors:
        width = NormalDist().inv_cdf((1 + COVERAGE) / 2)
        constants = {"enough": ENOUGH_ROWS, "width": width, "shared width": width}
        found = {name: torch.tensor(value) for name, value in constants.items()}
        return found | {"sharpness": torch.ones(len(self.candidates))}

    def personalize_all(self, cohort: Cohort) -> list[Tensors]:
        rows, alone = self._validation(cohort), torch.eye(len(self.candidates))
        means, counts = rows.losses(alone, cohort.shared["sharpness"], None)
        odds = -counts[:, None] * ((means + 1e-9).log() / 2 if rows.quantity else means)
        odds = (odds + DOUBT * alone[self.usual]).masked_fill(~rows.held, -torch.inf)
        shares = odds.softmax(1).nan_to_num()
        shares *= shares >= 2 * MIN_SHARE
        shares /= shares.sum(1, True).clamp(min=1e-12)
        return [{"shares": own.clone(), "overall": torch.ones(())} for own in shares]
