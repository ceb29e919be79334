"""Methods whose last layer starts from the user's class prototypes."""

from fedpersonal.config.rivals import ProtoMAMLSettings, ProtoPriorSettings
from fedpersonal.core.learner import Tensors
from fedpersonal.core.prototypes import FIRST_PRIOR, PRIOR
from fedpersonal.strategies.fedmaml import FedMAML
from fedpersonal.strategies.meta_gradient import MetaGradientStrategy


class ProtoMAML(FedMAML):
    settings_type = ProtoMAMLSettings


class ProtoPrior(MetaGradientStrategy[ProtoPriorSettings]):
    settings_type = ProtoPriorSettings

    def initial_extras(self, trainable: Tensors, latent_width: int | None) -> Tensors:
        return {PRIOR: next(iter(trainable.values())).new_tensor(FIRST_PRIOR).log()}
