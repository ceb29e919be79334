"""AFML (Chen and Li 2021), reconstructed from the paper's Equation 6."""

from fedpersonal.config.methods import AFMLSettings
from fedpersonal.core.afml import noise_parameters
from fedpersonal.core.learner import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.strategies.meta_gradient import MetaGradientStrategy


class AFML(MetaGradientStrategy[AFMLSettings]):
    """Learns a distribution over encoders, and a classifier that adapts on their noisy output."""

    settings_type = AFMLSettings

    def initial_extras(self, trainable: Tensors, latent_width: int | None) -> Tensors:
        encoder = {name: w for name, w in trainable.items() if name.startswith("encoder.")}
        if not encoder or latent_width is None:
            raise BadInputError(
                "AFML needs a network with a trainable `encoder` and a `classifier`"
            )
        settings = self.settings
        return noise_parameters(
            encoder, latent_width, settings.initial_weight_scale, settings.initial_latent_scale
        )
