"""Warnings that earlier releases stored in records, and that pages must not repeat."""

import re


def without_slide_name(warning: str) -> str:
    """Up to format 2, the warning of unreadable tiles ended with the name of a slide."""
    return re.sub(
        r"(?s)^(Left out .* unreadable tiles? of .* slides?), such as .*", r"\1.", warning
    )
