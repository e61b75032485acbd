"""Reads any usual image file as 8-bit RGB, and as a stored patch."""

import hashlib
import io
import shlex
import stat
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from histodg._util.images import decode
from histodg._util.progress import counted, say
from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.entry import Entry, bullets
from histodg.sources.names import match_key
from histodg.sources.samples import TIFF_STARTS, Depth, Samples, Unusable, png_samples, tiff_samples

# Pillow knows more, but some of those (EPS) start other programs.
FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".jp2", ".ppm"}
)

_PNG_DEPTH_AT = 24
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"

Extension = Literal["png", "jpg"]
Result = TypeVar("Result")

_EXTENSIONS: dict[str, Extension] = {"PNG": "png", "JPEG": "jpg"}


class Unreadable(Exception):
    """Why one file cannot be used, as a phrase to follow its name."""


def require_file(path: Path, most_bytes: int | None = None) -> None:
    try:
        status = path.stat()
    except FileNotFoundError:
        raise Unreadable("a broken link" if path.is_symlink() else "no such file") from None
    except (OSError, ValueError) as error:
        raise Unreadable(getattr(error, "strerror", None) or "not a file name") from None
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("not a file")
    if not status.st_size:
        raise Unreadable("an empty file")
    if most_bytes is not None and status.st_size > most_bytes:
        raise Unreadable(f"larger than the limit of {most_bytes // limits.MIB} MiB")


def read_file(path: Path, most_bytes: int = limits.PATCH_BYTES) -> bytes:
    require_file(path, most_bytes)
    try:
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(error.strerror) from None


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def open_image(
    content: bytes, most_pixels: int | None = None, bits: int | None = None
) -> Image.Image:
    """Open an image, which usually reads only its header.

    `bits` is how many are in use if it has 16. Without it, the file's own word or values decide.
    """
    most_pixels = most_pixels or limits.PATCH_PIXELS
    if content.startswith(TIFF_STARTS):
        samples = _decoded(tiff_samples, content, most_pixels)
        return _from_samples(samples, bits) if samples else _header(content, most_pixels)
    image = _header(content, most_pixels)
    if image.format == "PNG":
        # Pillow forgives a lost end, but OpenCV, which reads the stored patches, does not.
        if content.rfind(_PNG_END) < 0:
            raise Unreadable("damaged (it is cut off)")
        if content[_PNG_DEPTH_AT] == 16:
            samples = _decoded(png_samples, content)
            if _decoded(_turned, image):
                samples.orientation = image.getexif()[ExifTags.Base.Orientation]
            return _from_samples(samples, bits)
    return image


def depth_of(image: Image.Image) -> Depth | None:
    """Return what a 16-bit file shows of the bits in use, or None for any other image."""
    return image.info.get("depth")


def corrections(image: Image.Image) -> list[str]:
    """List what release 0.1.0 misread in an image that `open_image` gave."""
    return list(image.info.get("corrections", ()))


def _decoded(read: Callable[..., Result], *arguments: object) -> Result:
    try:
        return read(*arguments)
    except Unusable as reason:
        raise Unreadable(str(reason)) from None
    except Exception as error:  # decoders raise many kinds
        raise Unreadable(f"damaged ({error})") from None


def _from_samples(samples: Samples, bits: int | None) -> Image.Image:
    depth = samples.depth()
    used = (bits or depth.bits_alone) if depth else 8
    image = samples.image(used)
    image.info["depth"] = depth
    image.info["corrections"] = list(samples.corrections)
    if depth and used < 16:
        image.info["corrections"].append("unused-bits")
    return image


def _header(content: bytes, most_pixels: int) -> Image.Image:
    too_large = f"more than the limit of {most_pixels:,} pixels"
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        raise Unreadable(too_large) from None
    except UnidentifiedImageError:
        raise Unreadable("not an image, or in a format that histodg does not read") from None
    except Exception as error:  # Pillow's parsers raise many kinds
        raise Unreadable(f"damaged ({error})") from None
    if image.width * image.height > most_pixels:
        raise Unreadable(f"{image.width}×{image.height} is {too_large}")
    return image


def load(image: Image.Image) -> Image.Image:
    """Decode an opened image, and turn it upright."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image.load()
            if _turned(image):
                image = ImageOps.exif_transpose(image)
    except Exception as error:  # Pillow's decoders raise many kinds
        raise Unreadable(f"damaged ({error})") from None
    if image.mode in ("F", "I", "LAB"):
        raise Unreadable("32-bit, signed or Lab pixels; save it as 8- or 16-bit RGB")
    return image


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit RGB, which is white where it was transparent."""
    image = load(image)
    if image.mode.startswith("I;16"):
        # The high byte, as Pillow takes of 16-bit colour. convert() would clip at 255.
        high = 0 if image.mode == "I;16B" else 1
        image = Image.frombytes("L", image.size, image.tobytes()[high::2])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _turned(image: Image.Image) -> bool:
    return "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) != 1


def encode_png(image: Image.Image) -> bytes:
    """Encode the pixels without metadata, so that equal pixels give equal bytes."""
    encoded = io.BytesIO()
    Image.frombytes("RGB", image.size, image.tobytes()).save(encoded, "PNG")
    return encoded.getvalue()


def as_patch(
    content: bytes, size: int, field: float | None = None, bits: int | None = None
) -> tuple[bytes, Extension]:
    """Resize the central `field` pixels, or the central square, to `size`, and encode them.

    A file that needs no change keeps its own bytes.
    """
    image = open_image(content, bits=bits)
    if extension := _extension_if_kept(image, size, field):
        return content, extension
    return encode_png(_resized(image, size, field)), "png"


def patch_pixels(
    content: bytes, size: int, field: float | None = None, bits: int | None = None
) -> tuple[NDArray[np.uint8], Extension]:
    """Returns the pixels of the file that `as_patch` makes, without encoding it."""
    image = open_image(content, bits=bits)
    if not (extension := _extension_if_kept(image, size, field)):
        require_storable(image, content)
        return np.array(_resized(image, size, field)), "png"
    if extension == "jpg":  # OpenCV forgives a JPEG that is cut off.
        load(image)
    return _decoded(decode, content), extension


def _is_whole(image: Image.Image, field: float | None) -> bool:
    return field is None or abs(field - min(image.size)) < 0.5


def _extension_if_kept(image: Image.Image, size: int, field: float | None) -> Extension | None:
    unchanged = _is_whole(image, field) and image.size == (size, size)
    return _plain_extension(image) if unchanged else None


def _resized(image: Image.Image, size: int, field: float | None) -> Image.Image:
    image = to_rgb(image)
    side = min(image.size) if field is None or _is_whole(image, field) else min(field, *image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    box = (left, top, left + side, top + side)
    return image.resize((size, size), Image.Resampling.BILINEAR, box)


def require_storable(image: Image.Image, content: bytes) -> None:
    """Refuse a file that would keep its own bytes, but that training's decoder cannot read."""
    if _plain_extension(image):
        _decoded(decode, content)


def _plain_extension(image: Image.Image) -> Extension | None:
    """Return the file's extension if every decoder sees the same 8-bit RGB in it."""
    if image.mode != "RGB" or image.has_transparency_data or _turned(image):
        return None
    return _EXTENSIONS.get(image.format or "")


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
    keys = {match_key(name): name for name in given}
    for name in [*reversed(entry.path.split("/")[:-1]), entry.domain]:
        if name and match_key(name) in keys:
            return keys[match_key(name)]
    return keys.get("")
