"""The error for input that the user can correct."""


class UserError(ValueError):
    """Names what is wrong with an argument or a file, and the fix. Binaries print just this."""
