"""Reads Inductor's wrapper source."""

import re

_BOOKKEEPING = (
    r"#|assert_|del |with torch|torch\.cuda\.set_device|\w*stream\d* =|\w+ = (copy_if_misaligned|buf\d+\b)"
)


def statements(source):
    """The lines of `call` that do something."""
    body = source.partition("def call(")[2].partition("\nrunner =")[0]
    lines = (line.strip() for line in body.splitlines()[3:])
    return [line for line in lines if line and not re.match(_BOOKKEEPING, line)]


def steps(source):
    """One word for each copy, wait, kernel and library call."""
    words = {
        r"fxpasses\.(\w+)\.": r"\1",
        r"extern_kernels\.(\w+)\(": r"\1",
        r"\.run\(": "kernel",
        r"^cpp_fused": "host_kernel",
        r"\.copy_\(.*True\)": "async_copy",
        r"\.copy_\(.*False\)": "blocking_copy",
    }
    found = (
        (re.search(pattern, line), word) for line in statements(source) for pattern, word in words.items()
    )
    return [match.expand(word) for match, word in found if match]


def launches(source):
    return sum(
        bool(re.search(r"\.run\(|extern_kernels\.|torch\.ops\.aten\.", line)) for line in statements(source)
    )


def without_names(source):
    """Kernels are named after the nodes that they came from."""
    return [re.sub(r"(triton|cpp)_\w+_(\d+)\b", r"kernel\2", line) for line in statements(source)]


def without_line(program, line):
    """The same program with one line of its forward wrapper taken out."""
    wrapper = program.graphs[0]._wrappers[0]
    wrapper.__dict__.setdefault("whole", wrapper.source)
    lines = wrapper.whole.splitlines()
    indent, statement = re.fullmatch(r"( *)(.*)", lines[line]).groups()
    # A wait gives its first argument back.
    kept = re.sub(r"= torch\.ops\.[\w.]+\((\w+).*", r"= \1", statement) if " = " in statement else "pass"
    wrapper.source = "\n".join([*lines[:line], indent + kept, *lines[line + 1 :]])
    wrapper._loaded_for.clear()
    return program
