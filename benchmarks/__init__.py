"""Voxelith beside PyTorch, ONNX Runtime and OpenVINO. Run it with `make bench`."""
