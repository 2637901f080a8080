"""A program for the card. For each line of JSON on its input, it says which attention call torch chooses."""

import json
import sys
from typing import Any

import torch
import torch.utils.deterministic


def _tensor(shape: list[int], strides: list[int], dtype: str, requires_grad: bool) -> torch.Tensor:
    return torch.empty_strided(
        shape, strides, dtype=getattr(torch, dtype), device="cuda", requires_grad=requires_grad
    )


def _choice(question: dict[str, Any], order: list[int]) -> int:
    torch.use_deterministic_algorithms(question["is_deterministic"])
    torch._C._set_sdp_priority_order(order)
    tensors: list[Any] = [facts and _tensor(*facts) for facts in question["tensors"]]
    for name, is_enabled in question["switches"].items():
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)
    return torch._fused_sdp_choice(*tensors, **question["settings"])


def main() -> None:
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # torch settles the order for the card at its first choice.
    initial_order = torch._C._get_sdp_priority_order()
    sample = torch.empty(1, 1, 8, 8, dtype=torch.half, device="cuda")
    torch._fused_sdp_choice(sample, sample, sample)
    cards_order = torch._C._get_sdp_priority_order()
    for question in map(json.loads, sys.stdin):
        order = cards_order if question["order"] == initial_order else question["order"]
        answer: tuple[int | None, str | None]
        try:
            answer = _choice(question, order), None
        except RuntimeError as error:
            answer = None, str(error)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
