"""The error that a user can mend."""


class SetupError(Exception):
    """A process cannot start. The message names the cause and the remedy, and is shown as it is."""
