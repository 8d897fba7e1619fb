"""Fit tensors of any shape into the rows that a Communicator takes, and back."""

from collections.abc import Sequence
from math import prod

from torch import Tensor
from torch.nn.functional import pad

# Wide enough to keep a block busy, and narrow enough that a long vector spreads over many blocks.
ROW_WIDTH = 8192


def to_rows(tensor: Tensor, width: int, chunks: int = 1) -> Tensor:
    """Each of the tensor's equal chunks as whole rows, the last of them padded with zeros."""
    shape = tensor.shape
    if len(shape) == 2 and shape[1] == width and shape[0] % chunks == 0:
        return tensor  # each view would cost host time
    flat = tensor.reshape(chunks, tensor.numel() // chunks)
    padding = -flat.shape[1] % width
    flat = pad(flat, (0, padding)) if padding else flat
    return flat.reshape(flat.numel() // width, width)


def from_rows(rows: Tensor, shape: Sequence[int], chunks: int = 1) -> Tensor:
    """Undo `to_rows`."""
    if rows.shape == shape and rows.is_contiguous():
        return rows
    flat = rows.view(chunks, rows.numel() // chunks)
    return flat[:, : prod(shape) // chunks].contiguous().view(shape)
