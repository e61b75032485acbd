"""Tells the blend's name from a method's, without importing torch for any other name."""

from histodg.defaults import BLEND


def is_blend(method: str) -> bool:
    """Tells whether a user means the blend by this name. A plug-in's rule that has it keeps it."""
    if method.strip().lower() != BLEND.lower():
        return False
    from histodg.algorithms import ALGORITHMS

    return BLEND not in ALGORITHMS
