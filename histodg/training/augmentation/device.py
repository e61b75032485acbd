"""Applies the built-in augmentations to a whole batch on its device, with the host's draws.

Images are N × 3 × H × W unless said otherwise. Nothing here waits for the device.
"""

import io
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor, nn
from torch.nn import functional

from histodg._util.images import encode
from histodg.stain import Augmenter
from histodg.stain.augmenters import HED_VECTORS, HEDJitter, RandStainNA, StainAug
from histodg.stain.estimate import DENSITY, LINEAR_LIGHT, LUMINANCE, luminance_below, unmixing
from histodg.stain.scanner import ScannerAug, ScannerDraws, noise_table
from histodg.training.augmentation.protocol import LUMA

_XYZ = [
    [0.412453, 0.357580, 0.180423],
    [0.212671, 0.715160, 0.072169],
    [0.019334, 0.119193, 0.950227],
]
_LAB_BYTES = [[0, 116 * 2.55, 0, -16 * 2.55], [500, -500, 0, 128], [0, 200, -200, 128]]
_KNEE = 6 / 29


def mix(images: Tensor, matrix: Tensor) -> Tensor:
    """Sends each pixel through a 3 × 4 affine map, which is shared or one for each sample."""
    # A matrix product of this shape would leave most of a GPU idle, and could not be fused.
    *weights, shift = matrix[..., None, None].unbind(-3)
    first, second, third = images.split(1, 1)
    mixed = shift.addcmul(first, weights[0])
    return mixed.addcmul_(second, weights[1]).addcmul_(third, weights[2])


def affine(rows: object) -> Tensor:
    """Returns the rows as a matrix for `mix`. Rows of three get no shift."""
    matrix = torch.as_tensor(rows, dtype=torch.float32)
    return nn.functional.pad(matrix, (0, 4 - matrix.shape[1]))


def inverse(matrix: Tensor) -> Tensor:
    linear = matrix[:, :3].double().inverse()
    return torch.cat([linear, -linear @ matrix[:, 3:].double()], 1).float()


def to_bytes(values: Tensor) -> Tensor:
    """Rounds and clips values as storing them in 8 bits would."""
    return values.round().clamp_(0, 255)


def hue_chroma_value(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each pixel's hue, chroma and value. The hue is in sixths of a turn, from -1 to 5."""
    red, green, blue = images.split(1, 1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    step = chroma.clamp_min(1e-6)
    sixths = torch.where(value == green, (blue - red) / step + 2, (red - green) / step + 4)
    return torch.where(value == red, (green - blue) / step, sixths), chroma, value


def from_hue(sixths: Tensor, chroma: Tensor, value: Tensor) -> Tensor:
    phase = (sixths + torch.arange(5, 0, -2, device=value.device)[:, None, None]) % 6
    return value - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)


def into_hsv(images: Tensor) -> Tensor:
    """Converts to HSV as OpenCV stores it in 8 bits, with hues from 0 to 179."""
    sixths, chroma, value = hue_chroma_value(images)
    hue = (30 * sixths + 0.5).floor() % 180
    return torch.cat([hue, (255 * chroma / value.clamp_min(1)).round(), value], 1)


def out_of_hsv(channels: Tensor) -> Tensor:
    hue, saturation, value = channels.split(1, 1)
    return from_hue(hue / 30, value * saturation / 255, value)


class Lab(nn.Module):
    """Converts to and from CIE LAB as OpenCV stores it in 8 bits."""

    def __init__(self) -> None:
        super().__init__()
        xyz = affine(_XYZ)
        self.linear_light = nn.Buffer(torch.from_numpy(LINEAR_LIGHT))
        self.to_xyz = nn.Buffer(xyz / xyz.sum(1, keepdim=True))
        self.to_lab = nn.Buffer(affine(_LAB_BYTES))
        self.from_xyz = nn.Buffer(inverse(self.to_xyz))
        self.from_lab = nn.Buffer(inverse(self.to_lab))

    def into(self, levels: Tensor) -> Tensor:
        xyz = mix(self.linear_light[levels], self.to_xyz)
        bent = torch.where(xyz > _KNEE**3, xyz ** (1 / 3), xyz / (3 * _KNEE**2) + 4 / 29)
        return mix(bent, self.to_lab).round()

    def out_of(self, channels: Tensor) -> Tensor:
        bent = mix(channels, self.from_lab)
        xyz = torch.where(bent > _KNEE, bent**3, (bent - 4 / 29) * (3 * _KNEE**2))
        light = mix(xyz, self.from_xyz).clamp(0, 1)
        bright = light ** (1 / 2.4) * (255 * 1.055) - 255 * 0.055
        return torch.where(light > 0.0031308, bright, light * (255 * 12.92))


def augment_batch(pixels: Tensor, draws: Tensor, mirror: bool = False) -> Tensor:
    """Does what `Draws.apply` does, without rounding. `pixels` is N × H × W × 3, from 0 to 255."""
    geometry, colour = draws[:, :, None, None].split([6, 3], 1)
    images = _warp(pixels.permute(0, 3, 1, 2).float(), geometry, mirror)
    return _jitter(images, *colour.split(1, 1)).permute(0, 2, 3, 1)


def _warp(images: Tensor, geometry: Tensor, mirror: bool) -> Tensor:
    """Follows each output pixel back through the rotation, the flip and the crop."""
    top, left, height, width, flip, degrees = geometry.unbind(1)
    side = images.shape[-1]
    centre, angle = (side - 1) / 2, degrees.deg2rad()
    across = torch.arange(side, device=images.device) - centre
    down = across[:, None]
    x = (angle.cos() * across - angle.sin() * down + centre).round()
    y = (angle.sin() * across + angle.cos() * down + centre).round()
    inside = (torch.minimum(x, y) >= 0) & (torch.maximum(x, y) < side)
    if mirror:
        x, y = (torch.maximum(p, -1 - p).minimum(2 * side - 1 - p) for p in (x, y))
    x = torch.where(flip > 0, side - 1 - x, x)

    def in_patch(position: Tensor, start: Tensor, length: Tensor) -> Tensor:
        in_crop = ((position + 0.5) * length / side - 0.5).clamp_min(0).minimum(length - 1)
        return (start + in_crop) / centre - 1

    grid = torch.stack([in_patch(x, left, width), in_patch(y, top, height)], -1)
    warped = functional.grid_sample(images, grid, padding_mode="border", align_corners=True)
    return warped if mirror else warped * inside[:, None]


def _jitter(images: Tensor, brightness: Tensor, saturation: Tensor, hue: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    grey = LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
    images = (brightness * grey.lerp(images, saturation)).clamp(0, 255)
    sixths, chroma, value = hue_chroma_value(images)
    return from_hue(sixths + 6 * hue, chroma, value)


class DeviceScanner(nn.Module):
    """Maps N × 3 × H × W grey levels, and each sample's `ScannerDraws`, to grey levels."""

    width = len(ScannerDraws._fields)

    def __init__(self, scanner: ScannerAug, side: int) -> None:
        super().__init__()
        self.padding = "reflection" if scanner.mirror else "zeros"
        places = torch.arange(side)
        self.centres = nn.Buffer(
            functional.affine_grid(torch.eye(2, 3)[None], [1, 3, side, side], False)
        )
        offsets = torch.arange(-scanner.radius, scanner.radius + 1)
        self.exponents = nn.Buffer(-(offsets**2) / 2)
        # For each offset, the matrix that moves a line of pixels by it and repeats the edge.
        self.moves = nn.Buffer(torch.eye(side)[(offsets[:, None] + places).clamp(0, side - 1)])
        self.noise = nn.Buffer(torch.from_numpy(noise_table(3 * side**2)))
        self.jpeg = _Jpeg()

    def forward(self, images: Tensor, draws: Tensor) -> Tensor:
        columns = draws[..., None, None, None].unbind(1)
        magnification, sigma, sharpening, noise, start, quality = columns
        grid, side = self.centres / magnification, images.shape[-1]
        images = functional.grid_sample(
            images, grid, padding_mode=self.padding, align_corners=False
        )
        kernels = (self.exponents / sigma[:, 0] ** 2).softmax(-1)
        blur = (kernels @ self.moves.flatten(1)).unflatten(-1, (side, side))
        images = images.lerp(blur @ images @ blur.mT, -sharpening)
        stretches = self.noise.unfold(0, 3 * side**2, 1)[start.flatten().long()]
        field = stretches.view(-1, side, side, 3).permute(0, 3, 1, 2)
        images = to_bytes(images.addcmul(field, noise))
        return torch.where(quality > 0, self.jpeg(images, quality.flatten().long()), images)


@cache
def _quantization() -> Tensor:
    """Returns the host's JPEG steps for the 64 frequencies of luma and of chroma, by quality."""
    pixel = np.zeros((1, 1, 3), np.uint8)
    files = (JpegImageFile(io.BytesIO(encode(pixel, quality))) for quality in range(101))
    return torch.tensor([[file.quantization[0], file.quantization[1]] for file in files]).float()


class _Jpeg(nn.Module):
    """Loses what JPEG does: half of chroma's resolution, and the rounding of block frequencies."""

    def __init__(self) -> None:
        super().__init__()
        luma, (red, _, blue) = np.array(LUMA), np.eye(3)
        chroma = [(blue - luma) / (2 - 2 * LUMA[2]), (red - luma) / (2 - 2 * LUMA[0])]
        self.to_ycc = nn.Buffer(affine(np.column_stack([[luma, *chroma], [-128, 0, 0]])))
        self.from_ycc = nn.Buffer(inverse(self.to_ycc))
        cosines = scipy.fft.dct(np.eye(8), norm="ortho", axis=0)
        self.cosines = nn.Buffer(torch.from_numpy(np.kron(cosines, cosines)).float())
        self.steps = nn.Buffer(_quantization())

    def forward(self, images: Tensor, quality: Tensor) -> Tensor:
        side = images.shape[-1]
        luma_steps, chroma_steps = self.steps[quality].unbind(1)
        channels = functional.pad(
            mix(images, self.to_ycc).round(), (0, -side % 16) * 2, "replicate"
        )
        luma = self._rounded(channels[:, :1], luma_steps)[..., :side, :side]
        chroma = self._rounded(functional.avg_pool2d(channels[:, 1:], 2).round(), chroma_steps)
        half = (side + 1) // 2
        chroma = functional.interpolate(chroma[..., :half, :half], scale_factor=2, mode="bilinear")
        return to_bytes(mix(torch.cat([luma, chroma[..., :side, :side].round()], 1), self.from_ycc))

    def _rounded(self, planes: Tensor, steps: Tensor) -> Tensor:
        blocks = functional.pixel_unshuffle(planes[:, :, None], 8)
        steps = steps[:, None, :, None]
        kept = (self.cosines @ blocks.flatten(3) / steps).round() * steps
        restored = functional.pixel_shuffle((self.cosines.T @ kept).view_as(blocks), 8)
        return restored[:, :, 0].round().clamp(-128, 127)


Generators = Sequence[np.random.Generator]
Floats = NDArray[np.floating]


class DeviceStain(nn.Module):
    """Maps N × 3 × H × W bytes, and `width` draws a sample, to grey levels."""

    width: ClassVar[int]

    def __init__(self) -> None:
        super().__init__()
        self.density = nn.Buffer(torch.from_numpy(DENSITY))

    @staticmethod
    def draw(augmenter: Any, generators: Generators, stains: Floats) -> Floats:
        """Draws on the host, given each sample's generator and the row of its stain estimate."""
        raise NotImplementedError


def _restaining(vectors: Floats, gains: Floats, shifts: Floats) -> Floats:
    """Returns each sample's affine map of `restain`, flattened."""
    columns = vectors.swapaxes(-1, -2)
    linear = (columns * gains[:, None]) @ unmixing(vectors)
    return np.concatenate([linear, columns @ shifts[..., None]], 2).reshape(-1, 12)


def _stain_jitters(augmenter: StainAug | HEDJitter, generators: Generators) -> Floats:
    """Draws the gains and the shifts of each sample's stains."""
    drawn = np.array([augmenter.draw(generator) for generator in generators])
    return drawn.reshape(-1, 2, augmenter.STAINS).swapaxes(0, 1)


def _render(density: Tensor) -> Tensor:
    return (math.log(255) - density).exp_().add_(1e-4).floor_().clamp_max_(255)


class _HEDJitter(DeviceStain):
    width = 12

    @staticmethod
    def draw(augmenter: HEDJitter, generators: Generators, stains: Floats) -> Floats:
        return _restaining(HED_VECTORS, *_stain_jitters(augmenter, generators))

    def forward(self, pixels: Tensor, draws: Tensor) -> Tensor:
        return _render(mix(self.density[pixels.long()], draws.unflatten(1, (3, 4))))


class _StainAug(DeviceStain):
    width = 27

    def __init__(self) -> None:
        super().__init__()
        self.levels = nn.Buffer(torch.arange(256, dtype=torch.float64))
        self.linear_light = nn.Buffer(torch.from_numpy(LINEAR_LIGHT))
        self.luminance = nn.Buffer(affine(LUMINANCE))
        self.limit = luminance_below(StainAug.LIGHTNESS)

    @staticmethod
    def draw(augmenter: StainAug, generators: Generators, stains: Floats) -> Floats:
        known = ~np.isnan(stains[:, :1])
        stains = np.where(known, stains, [*HED_VECTORS[:2].ravel(), 0, 255])
        vectors = stains[:, :6].reshape(-1, 2, 3)
        gains, shifts = _stain_jitters(augmenter, generators)
        changed = _restaining(vectors, gains, shifts)
        unchanged = _restaining(vectors, np.ones_like(gains), shifts * 0)
        return np.concatenate([changed, unchanged, stains[:, 6:], known], 1)

    def forward(self, pixels: Tensor, draws: Tensor) -> Tensor:
        changed, unchanged = draws[:, :24].unflatten(1, (2, 3, 4)).unbind(1)
        low, high, known = draws[:, 24:].double().split(1, 1)
        stretched = ((self.levels - low) / (high - low) * 255).clamp(0, 255).long()
        levels = pixels.long()
        tables = self.linear_light[stretched][:, None, None].expand(*levels.shape[:3], 256)
        tissue = mix(tables.gather(3, levels), self.luminance) < self.limit
        density = self.density[levels]
        result = _render(torch.where(tissue, mix(density, changed), mix(density, unchanged)))
        return torch.where(known[..., None, None] > 0, result, pixels)


class _RandStainNA(DeviceStain):
    """Passes each sample through all three colour spaces, since picking some would stall a GPU."""

    width = 7

    def __init__(self) -> None:
        super().__init__()
        self.lab = Lab()
        self.to_hed = nn.Buffer(affine(unmixing(HED_VECTORS)))
        self.from_hed = nn.Buffer(affine(HED_VECTORS.T))

    @staticmethod
    def draw(augmenter: RandStainNA, generators: Generators, stains: Floats) -> Floats:
        drawn = map(augmenter.draw, generators)
        return np.array([[space, *mean, *spread] for space, mean, spread in drawn]).reshape(-1, 7)

    def forward(self, pixels: Tensor, draws: Tensor) -> Tensor:
        space, mean, spread = draws[:, :, None, None].split([1, 3, 3], 1)
        in_lab, in_hed = (space == RandStainNA.SPACES.index(name) for name in ("lab", "hed"))
        levels = pixels.long()
        channels = torch.where(in_lab, self.lab.into(levels), into_hsv(pixels.float()))
        channels = torch.where(in_hed, mix(self.density[levels], self.to_hed), channels)
        own_spread, own_mean = torch.std_mean(channels, (2, 3), correction=0, keepdim=True)
        matched = mean.addcmul(channels - own_mean, spread.abs() / own_spread.clamp_min(1e-4))
        stored = to_bytes(matched)
        result = to_bytes(torch.where(in_lab, self.lab.out_of(stored), out_of_hsv(stored)))
        return torch.where(in_hed, _render(mix(matched, self.from_hed)), result)


_ON_DEVICE: dict[type, type[DeviceStain]] = {
    HEDJitter: _HEDJitter,
    StainAug: _StainAug,
    RandStainNA: _RandStainNA,
}


def device_stain_of(augmenter: Augmenter | None) -> type[DeviceStain] | None:
    """Returns a built-in augmenter's counterpart on the device.

    It returns None for a plug-in, even one that subclasses a built-in augmenter.
    """
    return _ON_DEVICE.get(type(augmenter))
