"""The error for input that the user can correct, and one-line summaries of other errors."""


class UserError(ValueError):
    """Names what is wrong with an argument or a file, and the fix. Binaries print just this."""


def cause(error: Exception) -> str:
    """Returns an error's type and first line, without the paragraphs that Keras wraps it in."""
    lines = [line for line in str(error).splitlines() if line and "when calling layer" not in line]
    return f"{type(error).__name__}: {' '.join(lines[:1])[:300]}"
