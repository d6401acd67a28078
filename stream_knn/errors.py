"""The errors that a user can put right. Their text names the field and the cause."""


class UserError(ValueError):
    """A wrong config, file or call. Commands print it without a traceback and exit with 2."""


class ConfigError(UserError):
    """A setting is unknown, malformed, or at odds with another or with saved state."""


class RecordError(UserError):
    """A record cannot be used."""
