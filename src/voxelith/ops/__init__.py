"""The operators, one family a file: shape and dtype relations, a NumPy reference, and a gradient or an expansion."""

# Importing a family registers its ops.
from voxelith.ops import (
    activation,
    arithmetic,
    classes,
    columns,
    conv,
    dropout,
    elementwise,
    fused,
    joining,
    matmul,
    norm,
    pad,
    pool,
    reduce,
    resample,
    resize,
    roi,
    views,
)

__all__ = [
    "activation",
    "arithmetic",
    "classes",
    "columns",
    "conv",
    "dropout",
    "elementwise",
    "fused",
    "joining",
    "matmul",
    "norm",
    "pad",
    "pool",
    "reduce",
    "resample",
    "resize",
    "roi",
    "views",
]
