"""Spares every Python that a test starts, such as DVC's, most of its searches for garbage."""

import atexit
import gc

gc.set_threshold(10_000)
atexit.register(gc.freeze)
