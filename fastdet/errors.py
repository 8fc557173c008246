"""The error that stands for a mistake in what the user gave us."""


class FastdetError(ValueError):
    """Bad input, with a message that names the cause. The command line prints it without a traceback."""
