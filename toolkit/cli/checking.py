"""`fxpasses check`."""

import sys

from fxpasses.analysis.cost.cards import load_card
from fxpasses.card.environment import MAX_DEVICES
from fxpasses.card.errors import CardError
from fxpasses.checking.in_process import check_in_process
from fxpasses.checking.on_the_card import check_on_the_card

from .errors import CommandError
from .simulating import python_arguments


def check(
    script: list[str],
    module: list[str] | None,
    card: str,
    devices: int,
    max_seconds: float | None,
    as_json: bool,
) -> int:
    # `--json` is ours on either side of the program's name, up to a `--`.
    words = [*(module or ()), *script]
    split = words.index("--") if "--" in words else len(words)
    as_json = as_json or "--json" in words[:split]
    words = [word for word in words[:split] if word != "--json"] + words[split + 1 :]
    arguments = python_arguments([], words) if module else python_arguments(words, None)
    if not 1 <= devices <= MAX_DEVICES:
        raise CommandError(f"--devices must be from 1 to {MAX_DEVICES}, not {devices}")
    if max_seconds is not None and not 0 < max_seconds < 1e9:
        raise CommandError(f"--max-seconds must be above 0 and below 1e9, not {max_seconds:g}")
    try:
        load_card(card)
    except ValueError as error:
        raise CommandError(str(error)) from error
    output = sys.stderr if as_json else sys.stdout
    try:
        findings = check_on_the_card(arguments, card, devices, max_seconds, output)
    except CardError as error:
        print(
            f"fxpasses check: using the virtual GPU, which runs fewer programs, since {error}",
            file=sys.stderr,
        )
        findings = check_in_process(arguments, devices, max_seconds, output)
    print(findings.to_json() if as_json else findings)
    return findings.status
