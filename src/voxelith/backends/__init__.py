"""From a graph to a plan, for the CPU and for CUDA."""
