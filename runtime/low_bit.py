"""`LowBitMatrix`: a copy of a matrix in 4 or 8 bits, for torch's own 4-bit matmul.

It has one or two **planes**. The second holds what rounding to the first has lost.
"""

import torch
from torch.nn.functional import pad

from . import access

aten = torch.ops.aten
# So many weights share a scale and an offset. The kernel takes columns in tiles of 16, and rows in eights.
_GROUP, _TILES, _ROW_UNIT, _LEVELS = 64, 4, 8, 15
# Rounding takes float32 temporaries.
_ELEMENTS_AT_ONCE = 2**22


def is_possible_on(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def plane_bytes(rows: int, columns: int) -> int:
    elements = (rows + -rows % _ROW_UNIT) * (columns + -columns % _GROUP)
    return elements // 2 + elements // _GROUP * 2 * torch.bfloat16.itemsize


class LowBitMatrix:
    def __init__(self, matrix: torch.Tensor, plane_count: int, most_temporary_bytes: int) -> None:
        """The matrix is a plain tensor with a row for each output. It travels a slice at a time."""
        self._rows, self._columns = matrix.shape
        self.nbytes = plane_count * plane_bytes(*matrix.shape)
        elements = min(_ELEMENTS_AT_ONCE, most_temporary_bytes // (4 * torch.float32.itemsize))
        step = max(elements // self._columns // _ROW_UNIT, 1) * _ROW_UNIT
        self._planes: list[tuple[torch.Tensor, torch.Tensor]] = []
        for start in range(0, self._rows, step):
            left = access.fetch(matrix[start : start + step]).float()
            left = pad(left, (0, -self._columns % _GROUP, 0, -len(left) % _ROW_UNIT)).contiguous()
            for plane in range(plane_count):
                self._write(plane, start, *_rounded(left))

    def _write(self, plane: int, start: int, packed: torch.Tensor, scales: torch.Tensor) -> None:
        """The packed layout keeps each eight rows together."""
        if not start:
            tiles = -(-self._rows // _ROW_UNIT)
            whole = (
                packed.new_empty(tiles, *packed.shape[1:]),
                scales.new_empty(len(scales), tiles * _ROW_UNIT, 2),
            )
            self._planes.append(whole)
        self._planes[plane][0].narrow(0, start // _ROW_UNIT, len(packed)).copy_(packed)
        self._planes[plane][1].narrow(1, start, scales.shape[1]).copy_(scales)

    def linear(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rows = inputs.reshape(-1, self._columns).bfloat16()
        rows = (pad(rows, (0, -self._columns % _GROUP)) if self._columns % _GROUP else rows).contiguous()
        first, *others = (
            aten._weight_int4pack_mm(rows, packed, _GROUP, scales) for packed, scales in self._planes
        )
        result = sum(others, first.to(inputs.dtype))[:, : self._rows].unflatten(0, inputs.shape[:-1])
        return result if bias is None else result + bias


def _rounded(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns one plane of these rows, and leaves in them what it has lost."""
    groups = values.view(len(values), -1, _GROUP)
    low, high = torch.aminmax(groups, dim=2, keepdim=True)
    scale = ((high - low) / _LEVELS).clamp_(min=1e-12).bfloat16()
    middle = (low + 8 * scale.float()).bfloat16()
    steps = ((groups - middle) / scale).round_().clamp_(-8, 7)
    groups.sub_(middle).addcmul_(steps, scale, value=-1)
    levels = steps.add_(8).to(torch.uint8).view(len(values), -1)
    packed = aten._convert_weight_to_int4pack(levels[:, ::2] * 16 + levels[:, 1::2], _TILES)
    return packed, torch.cat([scale, middle], 2).transpose(0, 1)
