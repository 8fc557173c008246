"""The error that is raised for invalid input from the user."""


class FastdetError(ValueError):
    """Bad input, with a message that names the cause. The command line prints it without a traceback."""
