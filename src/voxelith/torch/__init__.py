"""The PyTorch bridge: it runs PyTorch's models on Voxelith's kernels, and adds operators that PyTorch lacks."""

from voxelith.errors import extra

with extra("torch"):
    from voxelith.torch.accelerating import accelerate, explain
    from voxelith.torch.compiling import backend
    from voxelith.torch.coverage import Coverage, LeftOut
    from voxelith.torch.library import roi_align, roi_pool

__all__ = ["Coverage", "LeftOut", "accelerate", "backend", "explain", "roi_align", "roi_pool"]
