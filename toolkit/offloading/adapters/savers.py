"""The functions with which libraries find tied weights as they save a model.

They take addresses only to compare them. Any other code that takes one is assumed to keep it, so a function
that is missing here costs speed and memory, and never a value.
"""

from typing import Any

from fxpasses.offloading.tensor.torch_identity import only_comparing_addresses

from .patching import wrap

# By the module in which their callers look them up.
_FUNCTIONS = {
    "safetensors.torch": ("_find_shared_tensors", "_is_complete"),
    "huggingface_hub.serialization._torch": (
        "_find_shared_tensors",
        "_is_complete",
        "get_torch_storage_size",
        "storage_ptr",
    ),
    "transformers.modeling_utils": ("id_tensor_storage", "_find_disjoint", "_find_identical"),
    "accelerate.utils.other": ("id_tensor_storage",),
    "peft.peft_model": ("id_tensor_storage",),
}


def watch() -> None:
    """Wraps those of the libraries that have been imported so far."""
    for module, names in _FUNCTIONS.items():
        for name in names:
            wrap(module, name, _only_comparing)


def _only_comparing(function: Any, *args: Any, **kwargs: Any) -> Any:
    with only_comparing_addresses():
        return function(*args, **kwargs)
