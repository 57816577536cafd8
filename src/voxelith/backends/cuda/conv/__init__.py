"""Convolution on a GPU."""
