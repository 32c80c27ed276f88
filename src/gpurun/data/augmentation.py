"""Random changes to training images, a batch at a time on its device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from gpurun.config.settings import Preprocess

# Fractions are drawn as whole numbers below this, so that one tensor holds all of a row's draws.
_STEPS = 2**24
_WIDEST_RATIO = 4 / 3


def draw(rows: int, wanted: Preprocess, generator: torch.Generator) -> Tensor:
    """Draws for each row: top, left, mirrored, four fractions for a box, and three for colour."""
    corners = torch.randint(2 * wanted.crop + 1, (rows, 2), generator=generator)
    sides = 2 if wanted.flip else 1
    mirrored = torch.randint(sides, (rows, 1), generator=generator)
    fractions = 7 if wanted.resized_crop or wanted.color_jitter else 0
    more = torch.randint(_STEPS, (rows, fractions), generator=generator)
    return torch.cat([corners, mirrored, more], dim=1)


def augment(
    images: Tensor, draws: Tensor, wanted: Preprocess, dtype: torch.dtype, divisor: float | None
) -> Tensor:
    """Applies each row's draws to its image. The result has the images' own scale."""
    if wanted.resized_crop or wanted.color_jitter:
        white = whitest(images, divisor)
        images = images.to(dtype)
        fractions = draws[:, 3:].to(dtype) / _STEPS
        if wanted.resized_crop:
            images = zoomed(images, *boxes(fractions[:, :4], wanted.resized_crop))
        if wanted.color_jitter:
            images = jittered(images, 1 + wanted.color_jitter * (2 * fractions[:, 4:] - 1), white)
    if wanted.flip or wanted.crop:
        images = shifted(images, draws, wanted.crop)
    return images


def whitest(images: Tensor, divisor: float | None) -> float:
    """Returns the value of a white pixel."""
    if divisor:
        return divisor
    return 255 if images.dtype == torch.uint8 else 1


def shifted(images: Tensor, draws: Tensor, crop: int) -> Tensor:
    """Crops each padded image at its drawn corner, and mirrors those that drew it."""
    count, channels, height, width = images.shape
    top, left, mirrored = draws[:, :3].split(1, dim=1)
    if crop:
        images = F.pad(images, (crop,) * 4)
        rows = top + torch.arange(height, device=images.device)
        images = images.gather(2, rows[:, None, :, None].expand(-1, channels, -1, images.shape[3]))
    columns = left + torch.arange(width, device=images.device)
    columns = torch.where(mirrored.bool(), columns.flip(1), columns)
    return images.gather(3, columns[:, None, None, :].expand(count, channels, height, width))


def boxes(fractions: Tensor, least_area: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns top, left, height and width, as shares of the image's sides."""
    area, ratio, top, left = fractions.unbind(1)
    area = least_area + (1 - least_area) * area
    # Only among the proportions that fit, so that no draw is ever refused.
    ratio = area.reciprocal().clamp(max=_WIDEST_RATIO) ** (2 * ratio - 1)
    height = (area / ratio).sqrt()
    width = (area * ratio).sqrt()
    return top * (1 - height), left * (1 - width), height, width


def zoomed(images: Tensor, top: Tensor, left: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Scales each image's box up to the whole image."""

    def places(start: Tensor, share: Tensor, pixels: int) -> Tensor:
        centres = (torch.arange(pixels, device=start.device).to(start.dtype) + 0.5) / pixels
        # Held within the outer pixels' centres, or black would bleed in.
        edge = 1 - 1 / pixels
        return (2 * (start[:, None] + share[:, None] * centres) - 1).clamp(-edge, edge)

    down = places(top, height, images.shape[2])
    across = places(left, width, images.shape[3])
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), dim=3)
    return F.grid_sample(images, grid, align_corners=False)


def jittered(images: Tensor, factors: Tensor, white: float) -> Tensor:
    """Multiplies each row's brightness, contrast and saturation, in that order."""
    brightness, contrast, saturation = factors[:, :, None, None, None].unbind(1)
    images = (images * brightness).clamp_(0, white)
    images = torch.lerp(_grey(images).mean((1, 2, 3), True), images, contrast).clamp_(0, white)
    return torch.lerp(_grey(images), images, saturation).clamp_(0, white)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    grey: Tensor = 0.2989 * red + 0.587 * green + 0.114 * blue
    return grey
