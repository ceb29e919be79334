"""The ways in which a command ends badly."""


class BadInputError(ValueError):
    """Something that the user gave is wrong. The message names it and the remedy."""


class BadMessageError(ValueError):
    """A peer sent something that cannot be used."""


class RunFailedError(RuntimeError):
    """A run began and could not go on."""


class DivergedError(RunFailedError):
    """Every user's result was not finite. Running it again would change nothing."""


def diverged(reasons: dict[str, str]) -> bool:
    return all(reason.startswith(FloatingPointError.__name__) for reason in reasons.values())


def all_failed(where: str, reasons: dict[str, str]) -> RunFailedError:
    user = min(reasons)
    kind = DivergedError if diverged(reasons) else RunFailedError
    return kind(f"{where}: every user failed. {user}: {reasons[user]}")
