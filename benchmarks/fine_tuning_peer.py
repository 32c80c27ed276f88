"""What fine_tuning.py compares gpurun with, as the libraries' own guides would write it."""

import csv
import json
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader


def one_forward_pass(folder):
    import timm
    from torchvision.datasets import ImageFolder

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    with torch.no_grad():
        for split in ("train", "val"):
            for images, _ in DataLoader(ImageFolder(folder / split, transform), 32):
                model(images)
    return {}


def plain_loop(folder):
    """With the settings that `transformer` has by default."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0)

    def collate(rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor([int(row["label"] == "positive") for row in rows])}

    def loader(split):
        with (folder / f"sst2-{split}.csv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        return DataLoader(rows, 32, shuffle=split == "train", collate_fn=collate)

    for batch in loader("train"):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.eval()
    with torch.no_grad():
        right = [model(**batch).logits.argmax(1) == batch["labels"] for batch in loader("dev")]
    return {"test_accuracy": torch.cat(right).float().mean().item()}


if __name__ == "__main__":
    job, folder, seed = sys.argv[1:]
    torch.manual_seed(int(seed))
    work = {"pictures": one_forward_pass, "texts": plain_loop}[job]
    print(json.dumps({"metrics": work(Path(folder))}))
