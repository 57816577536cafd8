"""Voxelith beside nnU-Net itself. Run it as `make bench-nnunet`."""
