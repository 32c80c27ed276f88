"""The settings for resizing images, which data sets and models share."""

import math
from typing import Annotated, Literal

from pydantic import Field

from gpurun.contract.component import Options

Side = Annotated[int, Field(ge=1, le=4096)]


class Resize(Options):
    """How an image of any size becomes the model's input."""

    size: tuple[Side, Side]
    """Height and width."""
    channels: Literal[1, 3] | None = None
    """3 repeats a grey image's channel. Default: as it comes."""
    fit: Literal["stretch", "crop"] = "stretch"
    """crop keeps the proportions, and cuts off the ends of the longer side."""
    crop_fraction: float = Field(default=1.0, ge=0.25, le=1)
    """Scale to size / crop_fraction, and keep the centre."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    def geometry(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The height and width to scale such an image to, and the top and left of what is kept.

        It rounds as torchvision's Resize and CenterCrop do.
        """
        kept_height, kept_width = self.size
        least_height = math.floor(kept_height / self.crop_fraction)
        least_width = math.floor(kept_width / self.crop_fraction)
        if self.fit == "crop":
            scaled_height = max(least_height, least_width * height // width)
            scaled_width = max(least_width, least_height * width // height)
        else:
            scaled_height = least_height
            scaled_width = least_width
        top = round((scaled_height - kept_height) / 2)
        left = round((scaled_width - kept_width) / 2)
        return scaled_height, scaled_width, top, left
