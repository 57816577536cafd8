"""Translations of the calls that only move elements: padding, joining, splitting and views."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from voxelith.functional import moving
from voxelith.functional.values import Value
from voxelith.torch.translations.registry import (
    TRANSLATIONS,
    CallContext,
    Translation,
    listed,
    require,
    translates,
)


@translates("pad")
def _pad(_: CallContext, input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    axes = list(range(-len(pairs), 0))
    return moving.pad(input, pairs, mode, value or 0, dim=axes) if any(pad) else input


TRANSLATIONS[torch.cat] = TRANSLATIONS[torch.concat] = Translation(
    lambda _, tensors, dim=0: moving.concat(tensors, dim)
)
translates("stack")(lambda _, tensors, dim=0: moving.concat([moving.expand_dims(x, dim) for x in tensors], dim))


@translates("repeat")
def _repeat(_: CallContext, input: Any, *repeats: Any) -> Value:
    return moving.tile(input, listed(repeats))


@translates("as_tensor contiguous cpu double float to type type_as", is_view=True)
def _convert(call: CallContext, input: Any, *_: object, **__: object) -> Value:
    require(isinstance(input, Value), "a tensor that is made from a list")
    return call.cast(input)


@translates("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze", is_view=True)
def _reshape(call: CallContext, input: Any, *_: object, **__: object) -> Value:
    require(call.dtype == input.dtype, "a view as another dtype")
    return moving.reshape(input, call.shape)


translates("expand expand_as", is_view=True)(lambda call, input, *_: moving.broadcast_to(input, call.shape))
translates("permute", is_view=True)(lambda _, input, *dims: moving.transpose(input, listed(dims)))
translates("t", is_view=True)(lambda _, input: moving.transpose(input))
translates("transpose swapaxes", is_view=True)(lambda _, input, dim0, dim1: moving.transpose(input, dim0, dim1))
translates("getitem", is_view=True)(lambda _, input, index: input[index])


@translates("narrow", is_view=True)
def _narrow(_: CallContext, input: Any, dim: int, start: int, length: int) -> Value:
    require(isinstance(start, int), "a start that is a tensor")
    first = start + input.shape[dim] * (start < 0)
    return moving.slice(input, first, first + length, dim=dim)


@translates("flip")
def _flip(_: CallContext, input: Any, *given: Any, dims: Sequence[int] = ()) -> Value:
    axes = listed(given or (dims,))
    return moving.slice(input, step=-1, dim=axes) if axes else input


@translates("roll")
def _roll(_: CallContext, input: Any, shifts: Any, dims: Any = None) -> Value:
    require(dims is not None and listed((dims,)) and 0 not in input.shape, "a roll of a flattened or an empty tensor")
    for shift, dim in zip(listed((shifts,)), listed((dims,)), strict=True):
        if cut := -shift % input.shape[dim]:
            input = moving.concat([moving.slice(input, cut, dim=dim), moving.slice(input, stop=cut, dim=dim)], dim)
    return input


def piece_of(index: int, method: str, input: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Return one of the views that `chunk`, `split` or `unbind` gives. A node of a region must be a single tensor."""
    return getattr(input, method)(*args, **kwargs)[index]


def _piece_of(call: CallContext, index: int, method: str, input: Any, /, *args: Any, **kwargs: Any) -> Value:
    # On a tensor that has no memory, PyTorch says where the piece begins.
    whole = torch.empty(input.shape, device="meta")
    piece = piece_of(index, method, whole, *args, **kwargs)
    require(piece.numel(), "empty pieces")
    corner = list(map(int, np.unravel_index(int(piece.storage_offset()), input.shape)))
    if method == "unbind":
        (dim,) = (*args, *kwargs.values()) or (0,)
        piece = piece.unsqueeze(dim % len(corner))
    return moving.reshape(moving.slice(input, corner, np.add(corner, piece.shape).tolist()), call.shape)


TRANSLATIONS[piece_of] = Translation(_piece_of, is_view=True)
