"""The error that is no fault of a message."""


class RegistryUnavailable(ConnectionError):
    """The schema registry gave no answer, so the call is to be repeated."""
