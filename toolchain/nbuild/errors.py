"""The exception that users see."""


class NbuildError(Exception):
    """A failure that the user can cause. The message names the cause and the remedy."""
