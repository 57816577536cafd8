"""The CPU's kernel generators, one family to a module or package."""
