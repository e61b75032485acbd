"""What a run's method was made of, so that runs of different methods can be held to agree."""

from pydantic import BaseModel

BACKBONE = "backbone"
"""Stands before a backbone's name, among the components' versions."""


class Components(BaseModel):
    """A component is an update rule, a backbone, a stain treatment, a pooling or another part.

    A run's key holds one digest of them all, which cannot show what two methods have in common.
    """

    versions: dict[str, str] = {}
    """By component, the version of its code or the digest of its weights."""
    owners: dict[str, str] = {}
    """By hyper-parameter, the component that gives it a default or a range of its own."""
