"""Attention, as transformers have it."""

from typing import Any

from voxelith.arguments import finite_number, flag
from voxelith.functional.calling import Operand, Out, operator
from voxelith.functional.values import build
from voxelith.ops.attention import Attention


@operator
def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    out: Out = None,
) -> Any:
    """Return softmax(scale × query @ key.T + attn_mask) @ value, over the last two axes. The others broadcast.

    `scale` is 1 / sqrt(features) by default. A mask of bools says which keys each query may see, and one of floats is
    added to the scores. With `is_causal`, query i sees only the keys up to i. A query that sees no key gets zeros.
    """
    name = Attention.name
    op = Attention(flag(name, "is_causal", is_causal), None if scale is None else finite_number(name, "scale", scale))
    return build(op, query=query, key=key, value=value, attn_mask=attn_mask)
