"""Running inside Flower's differential-privacy wrappers, or refusing to."""

import inspect
from dataclasses import dataclass

from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase

from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.strategies.schedule import Schedule

_WRAPPERS = DifferentialPrivacyFixedClippingBase, DifferentialPrivacyAdaptiveBase


@dataclass(frozen=True)
class Clipping:
    """A wrapper's noise hides one of `users` equal updates, none longer than `norm`."""

    users: int
    norm: float

    @classmethod
    def of_caller(cls) -> "Clipping | None":
        """A wrapper tells its strategy nothing, so it is looked for among the callers."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "configure_train" and isinstance(
                wrapper := frame.f_locals.get("self"), _WRAPPERS
            ):
                return cls(wrapper.num_sampled_clients, wrapper.clipping_norm)
        return None


def refusal(cause: str) -> BadInputError:
    return BadInputError(f"this would not be differentially private: {cause}")


def check_private(schedule: Schedule, weights: Tensors, clipping: Clipping | None) -> None:
    given = schedule.model_fields_set
    if clipping and "users_per_round" in given and schedule.users_per_round != clipping.users:
        raise refusal(
            f"`users_per_round` is {schedule.users_per_round}, and the noise is for "
            f"{clipping.users}; remove it, and the wrapper's `num_sampled_clients` decides"
        )
    if schedule.aggregator.name != "mean":
        raise refusal("the noise is sized for the plain mean; remove `aggregator`")
    if "evaluate_every" in given and schedule.evaluate_every:
        raise refusal("users' scores get no noise; remove `evaluate_every`")
    for name, tensor in weights.items():
        if not tensor.is_floating_point():
            raise refusal(
                f"`{name}` holds integers, which cannot be clipped or noised; "
                "use GroupNorm or LayerNorm in place of BatchNorm"
            )
