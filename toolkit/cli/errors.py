class CommandError(Exception):
    """Bad input, reported in one line with no traceback."""
