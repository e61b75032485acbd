"""How many bits of a 16-bit patch are in use: the file shows it, or the user is asked."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence

from histodg._util.progress import counted, say
from histodg.errors import UserError
from histodg.sources.entry import Entry, bullets
from histodg.sources.names import squashed
from histodg.sources.samples import Depth


def bits_of(entry: Entry, depth: Depth, given: Mapping[str, int]) -> int | None:
    """Decide one image's bits from that image and `--bits` alone. None if they leave it open."""
    if not depth.guessed:
        return depth.bits
    if (name := _name_in(given, entry)) is None:
        return None if depth.is_ambiguous else 16
    if depth.largest >= 2 ** given[name]:
        raise UserError(
            f"{entry.where} has values up to {depth.largest:,}, which do not fit in the "
            f"{given[name]} bits that --bits gives it. If cameras differ, give each domain or "
            "folder its own, as in --bits site_a=12 --bits site_b=16."
        )
    return given[name]


def assign_bits(deep: Sequence[tuple[Entry, Depth]], given: Mapping[str, int]) -> None:
    """Set the bits of each 16-bit image's entry, or ask for those that are not known."""
    unknown = []
    for entry, depth in deep:
        if (bits := bits_of(entry, depth, given)) is None:
            unknown.append((entry, depth))
        else:
            entry.bits = bits if bits < 16 else 0
    if unknown:
        raise ask_for_bits(unknown)
    if given and not deep:
        say("note: --bits changes nothing, as no image has 16 bits.")


def ask_for_bits(unknown: Sequence[tuple[Entry, Depth]]) -> UserError:
    """Word the refusal of images that could be either dark or from a camera of fewer bits."""
    several = len({entry.domain for entry, _ in unknown}) > 1
    places = defaultdict(list)
    for entry, depth in unknown:
        folder, slash, _ = entry.path.partition("/")
        places[folder if slash and folder and not several else entry.domain].append((entry, depth))
    lines = [
        f"{place}: {counted(len(images), 'image')} such as {images[0][0].name}, with values up to "
        f"{max(depth.largest for _, depth in images):,}"
        for place, images in sorted(places.items())
    ]
    example = shlex.quote(f"{min(places)}=12")
    return UserError(
        "These 16-bit images do not state how many bits they use, and their values would fit in "
        f"fewer:{bullets(lines, 10)}Values up to 4,095 fit in 12 bits, and up to 16,383 in 14. "
        f"Give the camera's depth with --bits N, or with --bits {example} for one domain or "
        "folder. If the images are only dark, that is --bits 16."
    )


def _name_in(given: Mapping[str, int], entry: Entry) -> str | None:
    """Find the key of `--bits` that holds for an image: its nearest folder, its domain, or ""."""
    keys = {squashed(name): name for name in given}
    for name in [*reversed(entry.path.split("/")[:-1]), entry.domain]:
        if name and squashed(name) in keys:
            return keys[squashed(name)]
    return keys.get("")
