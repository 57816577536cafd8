"""A recipe is the list of steps that come before a network and after it.

Each step is a small frozen value, in a module with its relatives. `step` says what a step does, `recipes` makes the
list from a model's settings, and `prepared` walks it there and back.
"""
