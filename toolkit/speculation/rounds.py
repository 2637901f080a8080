"""What a tree and a chain of drafts have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from fxpasses.runtime.planning.drafts import Shape


def cache_keyword(arguments: dict[str, Any]) -> str:
    """Returns the name under which the model takes its cache, which transformers has changed."""
    return "past_key_values" if "past_key_values" in arguments else "cache"


class Drafts(NamedTuple):
    """Node 0 is the last token so far, and each other node comes after its parent."""

    tokens: list[int]
    parents: list[int]

    def child(self, node: int, token: int) -> int | None:
        pairs = enumerate(zip(self.parents, self.tokens, strict=True))
        return next((at for at, pair in pairs if pair == (node, token)), None)


class Rounds(Protocol):
    """Owns the attention cache while a call speculates. Each round drafts, verifies and keeps."""

    @property
    def widths(self) -> Sequence[int]: ...

    def draft(self, last_token: int, shape: Shape) -> Drafts: ...

    def verify(self, drafts: Drafts) -> torch.Tensor:
        """Returns the model's own logits behind each node."""

    def keep(self, path: list[int]) -> None:
        """Leaves only these nodes' entries in the cache."""

    def forget_graphs(self) -> None: ...

    def close(self) -> None:
        """Hands the cache back."""
