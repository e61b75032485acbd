"""Keeping absolute paths, which can name a user or a patient, out of what is handed on."""

import re
from collections.abc import Iterable

from histodg._util.files import digest

_ABSOLUTE = re.compile(r"(?P<encoder>[^/:]+:)?(?P<path>/.*)", re.DOTALL)
"""An absolute path, perhaps after an encoder's name, as in uni:/a.pt."""
_IN_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)")
_SHORTENED = re.compile(r".*#[0-9a-f]{6}", re.DOTALL)


def is_absolute(name: str) -> bool:
    return bool(_ABSOLUTE.fullmatch(name))


def shortened(name: str) -> str:
    """Cut an absolute path down to its last name, and leave any other name as it is.

    A digest of the whole path follows, so that two files of one name can still be told apart.
    """
    if not (match := _ABSOLUTE.fullmatch(name)):
        return name
    last = match["path"].rstrip("/").rpartition("/")[2]
    # A copy in the Hugging Face cache is named by its commit, which says nothing to a reader.
    if cached := _IN_HUB_CACHE.search(match["path"]):
        last = f"{cached[1]}/{cached[2]}"
    return f"{match['encoder'] or ''}{last}#{digest(name)[:6]}"


def is_shortened(name: object) -> bool:
    return isinstance(name, str) and bool(_SHORTENED.fullmatch(name))


_PATH_IN_TEXT = re.compile(r"(?<![\w./~)\]<-])(/[^\s/'\"`]+){2,}(?<![.,;:)])")


def redact(text: str, names: Iterable[str] = ()) -> str:
    """Shorten every absolute path in a sentence. Only those among `names` may hold spaces."""
    for name in names:
        text = text.replace(name, shortened(name))
    return _PATH_IN_TEXT.sub(lambda match: shortened(match[0]), text)
