"""torchvision's Faster R-CNN, on a tiny backbone, finds bright squares."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign, box_iou

import gpurun

SIDE = 32
Objects = dict[str, Tensor]


def network(width: int = 16) -> nn.Module:
    backbone: Any = nn.Sequential(
        nn.Conv2d(3, width, 5, stride=2, padding=2),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, width, 5, stride=2, padding=2),
        nn.ReLU(),
    )
    backbone.out_channels = width
    model: nn.Module = FasterRCNN(
        backbone,
        min_size=SIDE,
        max_size=SIDE,
        rpn_anchor_generator=AnchorGenerator(sizes=((10,),), aspect_ratios=((1.0,),)),
        rpn_post_nms_top_n_train=12,
        rpn_post_nms_top_n_test=12,
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=3, sampling_ratio=1),
        box_head=TwoMLPHead(width * 3 * 3, 32),
        box_predictor=FastRCNNPredictor(32, num_classes=2),
    )
    return model


def picture() -> tuple[Tensor, Objects]:
    """A noisy picture, with one square in its left half and perhaps one in its right."""
    image = 0.3 * torch.rand(3, SIDE, SIDE)
    boxes = []
    for half in range(int(torch.randint(1, 3, ()))):
        size = int(torch.randint(8, 13, ()))
        left = half * SIDE // 2 + int(torch.randint(SIDE // 2 - size, ()))
        top = int(torch.randint(SIDE - size, ()))
        image[:, top : top + size, left : left + size] += 0.6
        boxes.append([left, top, left + size, top + size])
    labels = torch.ones(len(boxes), dtype=torch.long)
    return image, {"boxes": torch.tensor(boxes).float(), "labels": labels}


def as_lists(rows: list[tuple[Tensor, Objects]]) -> tuple[Any, ...]:
    """The collate function of torchvision's tutorial."""
    return tuple(zip(*rows, strict=True))


def squares() -> gpurun.Data:
    splits: Any = {
        name: [picture() for _ in range(count)]
        for name, count in {"train": 96, "validation": 24, "test": 24}.items()
    }
    return gpurun.Data(**splits, collate=as_lists)


def ap(outputs: list[Objects], targets: list[Objects], overlap: float = 0.5) -> float:
    """The average precision. Both lists have a dict for each picture of the split."""
    detections = []
    for output, target in zip(outputs, targets, strict=True):
        found = set()
        overlaps = box_iou(output["boxes"], target["boxes"])
        # The detector lists a picture's boxes from the likeliest down.
        for score, row in zip(output["scores"].tolist(), overlaps, strict=True):
            nearest = int(row.argmax())
            is_hit = bool(row[nearest] >= overlap) and nearest not in found
            detections.append((score, is_hit))
            if is_hit:
                found.add(nearest)
    hits = torch.tensor([is_hit for _, is_hit in sorted(detections, reverse=True)])
    precisions = hits.cumsum(0) / torch.arange(1, len(hits) + 1)
    return float((precisions * hits).sum()) / sum(len(target["boxes"]) for target in targets)
