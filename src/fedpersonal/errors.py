"""The ways in which a command ends badly."""


class BadInputError(ValueError):
    """Something that the user gave is wrong. The message names it and the remedy."""


class RunFailedError(RuntimeError):
    """A run began and could not go on."""


class DivergedError(RunFailedError):
    """Every user's result was not finite. Running it again would change nothing."""


def all_failed(where: str, reasons: dict[str, str]) -> RunFailedError:
    diverged = all(reason.startswith(FloatingPointError.__name__) for reason in reasons.values())
    user = min(reasons)
    kind = DivergedError if diverged else RunFailedError
    return kind(f"{where}: every user failed. {user}: {reasons[user]}")
