"""Decodes many tokens for each pass of an offloaded model's weights over the link."""

from .generating import speculate

__all__ = ["speculate"]
