"""The two ways in which a command ends badly."""


class BadInputError(ValueError):
    """Something that the user gave is wrong. The message names it and the remedy."""


class RunFailedError(RuntimeError):
    """A run began and could not go on."""
