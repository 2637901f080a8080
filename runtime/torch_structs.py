"""The only code that reads or writes torch's C++ structs, for three things that Python has no call for.

- A storage is pointed at other memory, so every tensor over it follows a move.
- A tripwire tells whether anybody has asked for a storage's writable address, by any route.
- A tensor is sent to its class's `__torch_dispatch__` from now on, and keeps its place in autograd.

The offsets are found by watching torch change scratch objects, and are then tested on others. Where that
fails, `are_known` is False, and the callers take the slow and safe side.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .torch_storages import bytes_of, storage_at, without_modes

# A StorageImpl starts with a vtable and two counts, a DataPtr, its size, eight flags, and then its hook.
_DATA, _DELETER, _CONTEXT, _NBYTES, _HOOK, _WORDS = 2, 3, 4, 6, 8, 9
_FLAGS = range(56, 64)
# A TensorImpl has its dispatch keys within these.
_TENSOR_WORDS = 26
# A hook gets the StorageImpl's address. This function of Python's ignores it, and needs no GIL.
_DO_NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value
_CPU = torch.device("cpu")
Hook = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _Layout(NamedTuple):
    # The deleters of memory that a storage does not own, and of one that is copied on write.
    no_deleter: int
    copy_on_write_deleter: int
    # torch 2.14 and later call a hook before they give a writable address.
    has_hook: bool
    # The bytes that make torch check requests for a writable and for a read-only address, and refuse both.
    checks_writes: int
    checks_reads: int | None
    refuses: int
    # The word of a tensor's dispatch keys, and the bits that send its ops to Python.
    keys: int
    python_keys: int


class _Scratch(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        return NotImplemented


def _words(storage: torch.UntypedStorage) -> Any:
    return (ctypes.c_uint64 * _WORDS).from_address(storage._cdata)


def _flags(storage: torch.UntypedStorage) -> Any:
    return (ctypes.c_uint8 * _FLAGS.stop).from_address(storage._cdata)


def _tensor_words(tensor: torch.Tensor) -> Any:
    return (ctypes.c_uint64 * _TENSOR_WORDS).from_address(tensor._cdata)


def _scratch() -> torch.Tensor:
    return torch.arange(8, dtype=torch.uint8, device=_CPU)


def _flags_set_by(change: Callable[[torch.Tensor], Any]) -> set[int]:
    flags = _flags((tensor := _scratch()).untyped_storage())
    before = list(flags)
    change(tensor)
    return {at for at in _FLAGS if flags[at] and not before[at]}


def _find_layout() -> _Layout:
    words = _words(storage := (tensor := _scratch()).untyped_storage())
    _expect((words[_DATA], words[_CONTEXT], words[_NBYTES]) == (*[storage.data_ptr()] * 2, 8))
    no_deleter = _words(_borrower := storage_at(storage.data_ptr(), 8, _CPU))[_DELETER]
    had_no_hook = not words[_HOOK]
    tensor._lazy_clone()
    refusing = _flags_set_by(lambda each: refuse_address(each.untyped_storage(), ""))
    (checks_writes,) = refusing & _flags_set_by(torch._C._set_throw_on_mutable_data_ptr)
    *checks_reads, refuses = sorted(refusing - {checks_writes})
    tensors = _scratch(), torch.Tensor._make_subclass(_Scratch, _scratch())
    keys = [torch._C._dispatch_keys(each).raw_repr() for each in tensors]  # type: ignore[attr-defined]
    place = list(zip(*map(_tensor_words, tensors), strict=True)).index(tuple(keys))
    flags = checks_writes, next(iter(checks_reads), None), refuses
    has_hook = had_no_hook and bool(words[_HOOK])
    return _Layout(no_deleter, words[_DELETER], has_hook, *flags, place, keys[0] ^ keys[1])


def _test(layout: _Layout) -> None:
    source, storage = _scratch(), torch.UntypedStorage(0, device=_CPU)
    _point(storage, source.data_ptr(), source.nbytes, layout)
    tensor, wire = bytes_of(storage, _CPU), Tripwire(storage, layout)
    wire.arm(storage)
    _expect(torch.equal(tensor, source) and not wire.is_tripped)
    _expect(tensor.data_ptr() == source.data_ptr() and wire.is_tripped)
    wire.bar(storage, "barred", None)
    _expect(_raises(RuntimeError, tensor.data_ptr) and _raises(RuntimeError, tensor.clone))
    if layout.has_hook and layout.checks_reads:
        wire.bar(storage, "barred", hook := Hook(lambda _: wire.disarm(storage)))
        _expect(_raises(RuntimeError, tensor.clone) and tensor.data_ptr() == source.data_ptr())
        del hook
    wire.disarm(storage)
    tensor.__class__ = _Scratch
    _tensor_words(tensor)[layout.keys] |= layout.python_keys
    _expect(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def _expect(holds: bool) -> None:
    if not holds:
        raise ValueError("a test on a scratch storage failed")


def _raises(error: type[Exception], function: Callable[[], Any]) -> bool:
    try:
        function()
    except error:
        return True
    return False


@functools.cache
def _layout() -> _Layout | None:
    try:
        with without_modes():
            _test(layout := _find_layout())
    except (ValueError, RuntimeError, AttributeError) as error:
        message = (
            f"fxpasses does not know the structs of torch {torch.__version__} ({error}). "
            "So no offloaded weight moves or is uploaded ahead, which is right but slow"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None
    return layout


def are_known() -> bool:
    """Whether the rest of this module works on this torch."""
    return _layout() is not None


def has_hook() -> bool:
    """Without one, torch's allocator ignores `record_stream` on an armed storage."""
    return not are_known() or _known_layout().has_hook


def _known_layout() -> _Layout:
    layout = _layout()
    assert layout
    return layout


def address_of(storage: torch.UntypedStorage) -> int:
    """Returns the storage's address, without tripping its wire."""
    return _words(storage)[_DATA] if are_known() else storage.data_ptr()


def point(storage: torch.UntypedStorage, target: torch.UntypedStorage) -> None:
    """Points a storage that owns no memory, and is not armed, at the target's memory."""
    _point(storage, address_of(target), target.nbytes(), _known_layout())


def _point(storage: torch.UntypedStorage, address: int, nbytes: int, layout: _Layout) -> None:
    words = _words(storage)
    # torch copies on write only from a DataPtr whose context is its data.
    words[_DATA : _CONTEXT + 1], words[_NBYTES] = (address, layout.no_deleter, address), nbytes


def trade_ownership(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Of two storages at one address, makes the one that did not own the memory its owner."""
    one, other, owner = _words(first), _words(second), slice(_DELETER, _CONTEXT + 1)
    assert one[_DATA] == other[_DATA]
    one[owner], other[owner] = other[owner], one[owner]


def set_python_dispatch(tensor: torch.Tensor, is_on: bool) -> None:
    """Sends the tensor's ops to its class's `__torch_dispatch__`, or no longer."""
    layout, words = _known_layout(), _tensor_words(tensor)
    words[layout.keys] = words[layout.keys] & ~layout.python_keys | layout.python_keys * is_on


def refuse_address(storage: torch.UntypedStorage, message: str) -> None:
    """Has torch raise an error with this message whenever the storage's address is asked for."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)  # type: ignore[attr-defined]


class Tripwire:
    """Tells whether a storage's writable address has been asked for. It must not outlive the storage.

    With no hook, the storage is made one that is copied on write and has no twin. torch makes it a plain one
    again at the same moment, and copies nothing.
    """

    def __init__(self, storage: torch.UntypedStorage, layout: _Layout | None = None) -> None:
        self._layout = layout or _known_layout()
        self._words, self._flags = _words(storage), _flags(storage)
        self._is_barred = False

    @property
    def is_tripped(self) -> bool:
        if self._is_barred:
            return False
        if self._layout.has_hook:
            return not self._words[_HOOK]
        return self._words[_DELETER] != self._layout.copy_on_write_deleter

    def arm(self, storage: torch.UntypedStorage) -> None:
        """With no hook, memory that another library owns cannot be watched, and so counts as tripped."""
        if self._layout.has_hook:
            self._words[_HOOK], self._flags[self._layout.checks_writes] = _DO_NOTHING, True
        elif self.is_tripped and self._words[_DATA] == self._words[_CONTEXT]:
            with without_modes():
                bytes_of(storage, storage.device)._lazy_clone()

    def bar(self, storage: torch.UntypedStorage, message: str, hook: Any) -> None:
        """Keeps the address from everybody, for memory that kernels cannot reach.

        A request for it raises the message. Where torch allows, one for a writable address calls the hook
        instead, which must disarm the wire and give the storage real memory.
        """
        self.disarm(storage)
        refuse_address(storage, message)
        self._is_barred = True
        # Before torch 2.16, a storage that calls the hook would give its false address to any reader.
        if hook and self._layout.has_hook and self._layout.checks_reads:
            self._words[_HOOK] = ctypes.cast(hook, ctypes.c_void_p).value
            # torch's check of a read still fails, since the storage is not copied on write.
            self._flags[self._layout.refuses] = False

    def disarm(self, storage: torch.UntypedStorage) -> None:
        layout, self._is_barred = self._layout, False
        self._flags[layout.refuses] = False
        if layout.checks_reads:
            self._flags[layout.checks_reads] = False
        if layout.has_hook:
            self._words[_HOOK] = 0
        else:
            storage.data_ptr()
