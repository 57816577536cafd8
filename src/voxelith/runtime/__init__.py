"""Compiling graphs through the plan cache, running plans, and taking the arrays of other libraries."""
