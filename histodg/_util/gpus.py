"""Refusing a GPU that this torch cannot use, where training would silently fall back to the CPU."""

import re
from typing import TYPE_CHECKING

from histodg.errors import UserError

if TYPE_CHECKING:
    import torch

OLDEST_CARD = (5, 0)
NEWEST_CARD_OF_CUDA_12_6 = (9, 0)
ON_THE_CPU = 'To use the CPU instead, set CUDA_VISIBLE_DEVICES="".'


def require_usable_gpus() -> None:
    """A machine without a visible GPU passes."""
    if problem := gpu_problem():
        raise UserError(". ".join(problem))


def usable_device() -> "torch.device":
    """Returns a GPU if there is one, for work in a single process."""
    import torch

    require_usable_gpus()
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def gpu_problem() -> tuple[str, str] | None:
    """The cause and the remedy."""
    import torch

    cuda, count = torch.version.cuda, torch.cuda.device_count()
    if cuda is None or not count:
        return None
    release = torch.__version__.partition("+")[0]

    def install(version: str) -> str:
        build = f"torch=={release}+cu{version.replace('.', '')}"
        return f"the CUDA {version} build of torch and torchvision ({build}; pytorch.org shows how)"

    # The count comes from the driver's management library, which answers whatever its age.
    if not torch.cuda.is_available():
        older = "" if cuda.startswith("12.") else f", or install {install('12.6')}"
        return (
            f"This machine has a GPU, but torch {release} for CUDA {cuda} cannot start on it",
            f"If `nvidia-smi` shows an older CUDA version, update the driver{older}. {ON_THE_CPU}",
        )
    kernels = torch.cuda.get_arch_list()
    for number in range(count):
        card = torch.cuda.get_device_capability(number)
        if kernels and not any(_runs_on(kernel, card) for kernel in kernels):
            remedy = f"Install {install('13.0' if card > NEWEST_CARD_OF_CUDA_12_6 else '12.6')}"
            return (
                f"torch {release} for CUDA {cuda} has no kernels for GPU {number}, "
                f"{torch.cuda.get_device_name(number)} (sm_{card[0]}{card[1]})",
                f"{remedy if card >= OLDEST_CARD else 'No build supports it'}. {ON_THE_CPU}",
            )
    return None


def _runs_on(kernel: str, card: tuple[int, int]) -> bool:
    """Machine code (sm_) runs on later cards of its generation, and PTX (compute_) on all later."""
    built = divmod(int(re.sub(r"\D", "", kernel)), 10)
    return built <= card and (kernel.startswith("compute_") or built[0] == card[0])
