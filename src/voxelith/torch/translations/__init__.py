"""Translations of PyTorch's functions and tensor methods into Voxelith's operators.

Each translation has the signature of what it stands for, after a `CallContext`. Arguments that it does not take, and
values that Voxelith refuses, leave the call in PyTorch.
"""

from voxelith.torch.translations import arithmetic, layers, moving  # noqa: F401 - They fill the table.
from voxelith.torch.translations.registry import TRANSLATIONS, CallContext

__all__ = ["TRANSLATIONS", "CallContext"]
