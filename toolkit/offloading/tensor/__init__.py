"""The class of offloaded tensors, its dispatch, and the table of ops."""

from . import torch_classes  # noqa: F401
