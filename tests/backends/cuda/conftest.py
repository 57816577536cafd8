"""These tests run on a GPU, or under TRITON_INTERPRET=1 in Triton's interpreter. Those of compiling need neither."""

import pytest
import torch

from tests.support.helpers import POISON, guarded
from voxelith.backends.cuda import open_gpu
from voxelith.backends.cuda.compiling import is_interpreted


@pytest.fixture
def gpu(monkeypatch):
    """New memory is poisoned. In the interpreter it also ends at a page that must not be touched."""
    gpu = open_gpu()
    allocate = gpu.allocate

    def poisoned(size):
        if is_interpreted() and size:
            return torch.from_numpy(guarded(size, at_end=True, alignment=16))
        return allocate(size).fill_(POISON)

    monkeypatch.setattr(gpu, "allocate", poisoned)
    return gpu
