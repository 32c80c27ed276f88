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
        high, wide = (math.floor(side / self.crop_fraction) for side in self.size)
        if self.fit == "crop":
            high, wide = max(high, wide * height // width), max(wide, high * width // height)
        return high, wide, round((high - self.size[0]) / 2), round((wide - self.size[1]) / 2)
