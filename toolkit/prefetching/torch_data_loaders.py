"""What `prefetch` knows of torch's `DataLoader`, and of torchdata's, which can save its position."""

import copy
import weakref
from typing import Any

from torch.utils.data import DataLoader, default_collate


def is_data_loader(loader: Any) -> bool:
    """Not a subclass with an `__iter__` of its own, nor accelerate's wrapper, which only claims the class."""
    module = getattr(getattr(type(loader), "__iter__", None), "__module__", "")
    return issubclass(type(loader), DataLoader) and module.startswith(("torch.", "torchdata."))


def gives_new_batches(loader: Any) -> bool:
    """Whether each batch is complete, in memory that neither a later batch nor a download will write."""
    if not is_data_loader(loader):
        return False
    return bool(loader.num_workers) or (
        loader.batch_sampler is not None and loader.collate_fn is default_collate
    )


def attributes_in_this_process(loader: DataLoader[Any]) -> dict[str, Any]:
    """Those that a fetch may change here, and that outlast the epoch."""
    passing = ["_iterator", "state_dict", *(["dataset", "collate_fn"] if loader.num_workers else [])]
    return {name: value for name, value in vars(loader).items() if name not in passing}


def can_be_held_back(loader: Any, iterator: Any) -> bool:
    """Whether `HeldBackState` can tell when the loader has moved on."""
    is_known = is_data_loader(loader) and hasattr(iterator, "_num_yielded")
    return is_known and vars(loader).get("_iterator") is iterator


def true_state(loader: Any) -> Any:
    return copy.deepcopy(type(loader).state_dict(loader))


class HeldBackState:
    """Stands in for a loader's `state_dict` while batches that it has given are not yet handed over.

    It is put on the loader itself, since `for batch in prefetch(loader)` leaves the program no other object.
    """

    def __init__(self, loader: Any, state: Any) -> None:
        self._loader, self._state = weakref.ref(loader), state
        self._iterator, self._position = weakref.ref(loader._iterator), loader._iterator._num_yielded

    def __call__(self) -> Any:
        loader: Any = self._loader()
        iterator: Any = loader._iterator
        is_the_same = iterator is not None and iterator is self._iterator()
        if is_the_same and iterator._num_yielded == self._position:
            return copy.deepcopy(self._state)
        return type(loader).state_dict(loader)


def hold_back_state(loader: Any, iterator: Any, state: Any) -> None:
    """With None, the loader answers for itself again."""
    if loader._iterator is iterator and state is not None:
        vars(loader)["state_dict"] = HeldBackState(loader, state)
    elif isinstance(vars(loader).get("state_dict"), HeldBackState):
        del vars(loader)["state_dict"]
