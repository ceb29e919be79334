"""Running inside Flower's differential-privacy wrappers, or refusing to."""

from fedpersonal.core.tensors import Tensors
from fedpersonal.privacy.settings import refusal
from fedpersonal.strategies.schedule import Schedule
from fedpersonal.strategies.wrappers import Clipping


def check_private(schedule: Schedule, weights: Tensors, clipping: Clipping | None) -> None:
    given = schedule.model_fields_set
    if clipping and "users_per_round" in given and schedule.users_per_round != clipping.users:
        raise refusal(
            f"`users_per_round` is {schedule.users_per_round}, and the noise is for "
            f"{clipping.users}; remove it, and the wrapper's `num_sampled_clients` decides"
        )
    if schedule.privacy.epsilon:
        raise refusal("`privacy` adds its own noise; use it without Flower's wrappers and mods")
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
