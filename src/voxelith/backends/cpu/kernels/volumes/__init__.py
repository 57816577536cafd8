"""Kernels for the work around a network: statistics, scaling, resampling, blending and labels.

They run on pieces of a volume, whose shapes and tables change from one piece to the next. A plan for each piece would
cost more than its work, so each of these is a single kernel that `calling` runs on NumPy arrays.
"""
