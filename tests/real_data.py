"""Where the real data sets are. A test that needs a missing one is skipped, except in CI."""

import os
from pathlib import Path

import pytest

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def skip_or_fail(reason):
    if os.environ.get("GPURUN_TEST_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


def find(name):
    """The path of "FashionMNIST", or of one such as "MNIST" or "tables/mpg.csv"."""
    folder = os.environ.get("GPURUN_TEST_DATA")
    places = [Path(folder).resolve() / name] if folder else []
    if name == "FashionMNIST":
        places.append(DEBIAN_FASHION_MNIST)
    for place in places:
        if place.exists():
            return place
    return skip_or_fail(f"{name} is not in the folder that GPURUN_TEST_DATA names")
