"""Errors that a user can mend."""

import errno


class SetupError(Exception):
    """A process cannot start. The message names the cause and the remedy, and is shown as it is."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
