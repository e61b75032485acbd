"""ScannerAug for a whole batch, with the draws that the host would use."""

import io
from functools import cache

import numpy as np
import scipy
import torch
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor, nn
from torch.nn import functional

from histodg._util.images import encode
from histodg.stain.scanner import ScannerAug, ScannerDraws, noise_table
from histodg.training.augmentation.device_colour import affine, inverse, mix, to_bytes
from histodg.training.augmentation.protocol import LUMA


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
        magnification, sigma, sharpening, noise, start, quality = draws[
            ..., None, None, None
        ].unbind(1)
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
    """By quality, the host's steps for the 64 frequencies of luma and of chroma."""
    pixel = np.zeros((1, 1, 3), np.uint8)
    files = (JpegImageFile(io.BytesIO(encode(pixel, quality))) for quality in range(101))
    return torch.tensor([[file.quantization[0], file.quantization[1]] for file in files]).float()


class _Jpeg(nn.Module):
    """What JPEG loses: half of chroma's resolution, and each block's rounded frequencies."""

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
        side, (luma_steps, chroma_steps) = images.shape[-1], self.steps[quality].unbind(1)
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
