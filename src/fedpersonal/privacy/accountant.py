"""Epsilon from noise, and noise from epsilon, by the accountant of Gopi et al. 2021."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

# The accountant's bounds lie about this share of epsilon from its estimate. We state the upper one.
PRECISION = 0.004
# A calibrated epsilon is at most this share below the one that was asked for.
SLACK = 0.004
# The accountant's sums overflow near e^709, and no such epsilon protects anyone.
MAX_EPSILON = 300


class Mechanism(NamedTuple):
    """`steps` Gaussian sums, each over a Poisson sample, with noise of so many sensitivities."""

    noise_multiplier: float
    sampling_rate: float = 1.0
    steps: int = 1


def epsilon_of(mechanisms: Iterable[Mechanism], delta: float) -> float:
    """An upper bound for all of them together, and infinity where it is absurdly large."""
    sampled, precision = Counter[tuple[float, float]](), 0.0
    for noise, rate, steps in mechanisms:
        if rate < 1:
            sampled[noise, rate] += steps
        else:  # without sampling, Gaussians compose to a single one
            precision += steps / noise**2
    whole = [Mechanism(precision**-0.5)] if precision else []
    parts = (*whole, *(Mechanism(*key, steps) for key, steps in sorted(sampled.items())))
    return _epsilon(parts, delta) if parts else 0.0


@cache
def _epsilon(parts: tuple[Mechanism, ...], delta: float) -> float:
    # Here, so that a node without a budget of its own does not import SciPy for it.
    import prv_accountant as prv
    from prv_accountant.other_accountants import RDP

    steps = [part.steps for part in parts]
    variables = [
        prv.PoissonSubsampledGaussianMechanism(rate, noise)
        if rate < 1
        else prv.GaussianMechanism(noise)
        for noise, rate, _ in parts
    ]
    for variable in variables[parts[0].sampling_rate == 1 :]:
        variable.rdp = _at_whole_orders(variable.rdp)
    *_, rough = RDP(variables).compute_epsilon(delta, steps)
    if rough > MAX_EPSILON:
        return math.inf
    if rough <= 0:  # delta alone covers so much noise
        return 0.0
    accountant = prv.PRVAccountant(variables, PRECISION * rough, delta / 1000, steps)
    return max(float(accountant.compute_epsilon(delta, steps)[2]), 0.0)


def _at_whole_orders(rdp: Callable[[float], float]) -> Callable[[float], float]:
    """Renyi bounds only size the accountant's grid. At other orders they take most of its time,
    and the next whole order's is a bound too."""
    known = cache(rdp)
    return lambda order: known(math.ceil(order))


@cache
def calibrate(epsilon: float, delta: float, sampling_rate: float, steps: int) -> float:
    """The noise multiplier at which these steps cost just under `epsilon`."""
    if sampling_rate == 1 and steps > 1:
        return calibrate(epsilon, delta, 1, 1) * math.sqrt(steps)
    # The central limit of Bu et al. 2020, as a first guess.
    mu = epsilon / (math.sqrt(2 * math.log(1 / delta)) * 0.75 + epsilon / 8)
    guess = math.log1p((mu / sampling_rate) ** 2 / steps) ** -0.5 if sampling_rate < 1 else 1 / mu
    return enough_noise(Mechanism(guess, sampling_rate, steps), (), epsilon, delta)


def enough_noise(new: Mechanism, spent: Iterable[Mechanism], epsilon: float, delta: float) -> float:
    """The multiplier for `new` at which it and `spent` cost just under `epsilon`, by secants."""
    spent, target = list(spent), math.log(epsilon * (1 - SLACK / 2))
    low, high, at, slope, last = -math.inf, math.inf, math.log(new.noise_multiplier), -1.5, None
    while high - low > SLACK / 10:
        cost = epsilon_of([*spent, new._replace(noise_multiplier=math.exp(at))], delta)
        if epsilon * (1 - SLACK) <= cost <= epsilon:
            return math.exp(at)
        low, high = (at, high) if cost > epsilon else (low, at)
        excess = math.log(min(max(cost, 1e-9), MAX_EPSILON)) - target
        if last and last[1] != excess:
            slope = min((excess - last[1]) / (at - last[0]), -1e-3)
        last, at = (at, excess), at - max(min(excess / slope, 1), -1)
        if not low < at < high:
            at = (low + high) / 2
        if at > math.log(new.noise_multiplier) + 20:
            raise ValueError(f"what is spent leaves nothing of epsilon {epsilon:g}")
    return math.exp(high)
