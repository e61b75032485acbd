"""Taking absolute paths out of sentences that are handed on."""

import re
from collections.abc import Iterable

from histodg._util.private_paths import shortened

_PATH_IN_TEXT = re.compile(r"(?<![\w./~)\]<-])(/[^\s/'\"`]+){2,}(?<![.,;:)])")


def redact(text: str, names: Iterable[str] = ()) -> str:
    """Shorten every absolute path in a sentence. Only those among `names` may hold spaces."""
    for name in names:
        text = text.replace(name, shortened(name))
    return _PATH_IN_TEXT.sub(lambda match: shortened(match[0]), text)
