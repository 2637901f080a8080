"""Seeded random claims about sizes, and their truth by brute force."""

import itertools
import random


def outcomes(case, reach=9):
    """What the claim comes to on a grid of the points that the assumptions admit."""
    axes = [
        [v for v in (*range(low, low + reach), 16, 24, 37, 1000) if high is None or v <= high]
        for low, high in case["symbols"].values()
    ]
    admitted, claim = (
        compile(text, "", "eval") for text in (" and ".join(["1", *case["assume"]]), case["claim"])
    )
    found = set()
    for point in itertools.product(*axes):
        names = dict(zip(case["symbols"], point, strict=True))
        try:
            if eval(admitted, names):
                found.add(eval(claim, names))
        except ZeroDivisionError:
            continue
    return found


def random_case(seed):
    """The two sides are alike, so that many of these claims always hold, and many nearly do."""
    rng = random.Random(seed)
    names = "abc"[: rng.randint(1, 3)]

    def leaf():
        return rng.choice([*names, *names, str(rng.choice([1, 2, 3, 4, 8]))])

    def term(depth):
        if depth == 0 or rng.random() < 0.15:
            return rng.choice(names)
        form = rng.choice(
            ["({}+{})", "({}-{})", "({}*{})", "({}//{})", "({}%{})", "min({},{})", "max({},{})"]
        )
        return form.format(term(depth - 1), leaf() if rng.random() < 0.7 else term(depth - 1))

    def disturbed(text):
        forms = [
            "({0}//{1}*{1})",
            "(({0}+{1}-1)//{1}*{1})",
            "({0}//{1}*{1}+{0}%{1})",
            "({0}%{1})",
            "({0}*{1})",
        ]
        forms += ["({0}//{1})", "max({0},{1})", "min({0},{1})", "{1}", "({0}-1)", "(-((-{0})//{1}))"]
        name = rng.choice([name for name in names if name in text.replace("max", "")])
        return (
            text.replace("max", "MAX")
            .replace(name, rng.choice(forms).format(name, leaf()), 1)
            .replace("MAX", "max")
        )

    facts = [f"{{}}%{leaf()} == 0", f"{{}} >= {term(1)}", f"{{}} < {term(1)}", f"{{}} != {leaf()}"]
    left = term(rng.randint(0, 3))
    return {
        "symbols": {
            name: [rng.choice([-3, 0, 1, 1, 2, 2, 2]), rng.choice([None] * 4 + [8, 64])] for name in names
        },
        "assume": [rng.choice(facts).format(rng.choice(names)) for _ in range(rng.choice([0, 0, 1, 1, 2]))],
        "claim": f"{left} {rng.choice(['<=', '>=', '<=', '>=', '<', '==', '!='])} {disturbed(left)}",
    }
