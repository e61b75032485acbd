"""Launches a step's kernels all at once, by replaying a graph that was recorded earlier."""
