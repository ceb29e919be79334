"""Running inside Flower's differential-privacy wrappers, or refusing to."""

from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.strategies.schedule import Schedule
from fedpersonal.strategies.wrappers import Clipping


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
