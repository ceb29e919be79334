"""FedPer-Meta, which is Per-FedAvg (Fallah et al. 2020) and unrelated to FedPer."""

from fedpersonal.config.methods import FedPerMetaSettings
from fedpersonal.strategies.averaging import AveragingStrategy


class FedPerMeta(AveragingStrategy[FedPerMetaSettings]):
    """w <- the unweighted mean of the users' weights after their local meta-steps."""

    settings_type = FedPerMetaSettings

    def why_not_private(self) -> str | None:
        return None
