"""The error that a user can fix."""


class InputError(Exception):
    """A bad schema, setting or data file. The message names the file, the place and the remedy.

    It may be logged, so it never quotes a record.
    """
