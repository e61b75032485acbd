"""A report's methods under any spelling that a sweep takes, without loading the methods."""

from collections.abc import Collection

from histodg.errors import unknown


def as_recorded(name: str, recorded: Collection[str], kind: str) -> str:
    """Finds a method's recorded name. Parts may be in any order and case, and may omit ERM."""
    if name in recorded:
        return name
    alike = [other for other in recorded if _parts(other) == _parts(name)]
    if len(alike) != 1:
        raise unknown(kind, name, sorted(recorded))
    return alike[0]


def _parts(name: str) -> set[str]:
    return {part.strip().lower() for part in name.split("+")} - {"erm"}
