"""Takes a safeguard out of a library's function, to see that its absence is found."""

import inspect
import re
import textwrap
from contextlib import contextmanager


@contextmanager
def without(function, call):
    """Each one-line statement of the function that matches the pattern `call` becomes `pass`."""
    function = inspect.unwrap(function)
    lines, first = inspect.getsourcelines(function)
    source, count = re.subn(rf"(?m)^( *)[\w.()]*{call}.*", r"\1pass", textwrap.dedent("".join(lines)))
    assert count, f"{function.__qualname__} has no {call}"
    original, names = function.__code__, dict(function.__globals__)
    exec(compile("\n" * (first - 1) + source, original.co_filename, "exec"), names)
    function.__code__ = inspect.unwrap(names[function.__name__]).__code__
    try:
        yield
    finally:
        function.__code__ = original
