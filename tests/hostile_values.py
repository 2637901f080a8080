"""bfloat16 values that a compressor might get wrong."""

import torch


def every_pattern():
    return torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)


def bell(count):
    return torch.randn(count).bfloat16()


def _among(values, usual, share):
    return torch.where(
        torch.rand(len(usual)) < share, values[torch.randint(len(values), (len(usual),))], usual
    )


def _bits(*patterns):
    return torch.tensor(patterns).short().view(torch.bfloat16)


# Each gives this many values.
DISTRIBUTIONS = {
    "a bell curve": bell,
    "any patterns among usual ones": lambda count: _among(every_pattern(), bell(count), 0.1),
    "random bits": lambda count: _among(every_pattern(), bell(count), 1),
    "signed zeros": lambda count: _among(_bits(0, -0x8000), bell(count), 1),
    "half pruned": lambda count: _among(_bits(0), bell(count), 0.5),
    "subnormals": lambda count: _among(every_pattern()[:128], _bits(1).repeat(count), 0.9),
    "infinities and NaN payloads": lambda count: _among(
        every_pattern()[-128:], _bits(-128).repeat(count), 0.9
    ),
    "a scale for each stretch": lambda count: (
        bell(count) * 2.0 ** (torch.arange(count) // 4096 * 9 % 200 - 100).bfloat16()
    ),
    "one block of exceptions": lambda count: torch.cat([every_pattern()[::32], bell(count)])[:count],
}
