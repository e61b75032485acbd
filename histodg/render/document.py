"""A document is a list of blocks, which know nothing of the format that they will be written in.

`formats` writes them to a terminal and to Markdown, `latex` to LaTeX, and `pages` to HTML. Every
text in a block is plain, and each writer escapes it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from histodg.render.table import Table


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: Literal["plain", "strong", "note"] = "plain"


@dataclass(frozen=True)
class Items:
    lines: Sequence[str]
    numbered: bool = False


@dataclass(frozen=True)
class Command:
    """A command line, which is never wrapped so that it can be pasted."""

    text: str


@dataclass(frozen=True)
class Drawing:
    """A figure with its caption. Terminals and LaTeX leave it out."""

    name: str
    """A file name without extension."""
    title: str
    render: Callable[[str], bytes]
    """Returns the figure in an image format, such as "svg"."""
    caption: str = ""


@dataclass(frozen=True)
class Thumbnail:
    jpeg: bytes | None
    heading: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Thumbnails:
    """A grid of samples. Only a page shows it."""

    samples: Sequence[Thumbnail]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence["Block"]
    style: Literal["plain", "verdict", "warnings", "folded", "appendix"] = "plain"
    """A page shows a verdict's figures beside its text, and opens a folded section on a click.

    An appendix is folded too, and is too long for Markdown and LaTeX, which leave it out.
    """


Block = Paragraph | Items | Command | Table | Drawing | Thumbnails | Section
Kind = TypeVar("Kind", bound=Block)


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]

    def find(self, kind: type[Kind]) -> list[Kind]:
        """Lists the blocks of one kind, at any depth and in their order."""
        return [block for block in _walk(self.blocks) if isinstance(block, kind)]


def _walk(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield block
        if isinstance(block, Section):
            yield from _walk(block.blocks)


def present(*blocks: Block | None) -> list[Block]:
    """Drops the blocks that are None, and the sections and lists that are empty."""
    return [block for block in blocks if block is not None and not _is_empty(block)]


def _is_empty(block: Block) -> bool:
    if isinstance(block, Section):
        return not block.blocks
    return isinstance(block, Items) and not block.lines


def reworded(block: Block, change: Callable[[str], str]) -> Block:
    """Applies `change` to every sentence and command within a block."""
    match block:
        case Paragraph() | Command():
            return replace(block, text=change(block.text))
        case Items():
            return replace(block, lines=list(map(change, block.lines)))
        case Section():
            return replace(block, blocks=[reworded(inner, change) for inner in block.blocks])
    return block
