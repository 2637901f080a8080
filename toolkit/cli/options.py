"""`--card` and `--option NAME=VALUE`, as the options of `torch.compile`."""

import json
from typing import Any

from fxpasses.backend import settings_for
from fxpasses.passes.infra.switches import kebab_case
from fxpasses.pipeline import default_pipeline, option_names

from .errors import CommandError


def options_from(card: str | None, assignments: list[str]) -> dict[str, Any]:
    """A pass's option may go without its "fxpasses.". Any other name is Inductor's."""
    ours = set().union(*map(option_names, default_pipeline()))
    options: dict[str, Any] = {"fxpasses.profile": card} if card else {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals):
            raise CommandError(f"expected --option NAME=VALUE, not {assignment!r}")
        bare = kebab_case(name.lower().removeprefix("fxpasses.")).replace("-", "_")
        options[f"fxpasses.{bare}" if bare in ours else name] = _value(text)
    try:
        settings_for(None, None, options)
    except (ValueError, RuntimeError) as error:
        # Inductor goes on to list its hundreds of options.
        raise CommandError(str(error).partition(", known options")[0]) from error
    return options


def _value(text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    try:
        return words[text.lower()] if text.lower() in words else json.loads(text)
    except ValueError:
        return text
