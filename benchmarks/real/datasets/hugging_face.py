"""Datasets, image processors and tokenizers from Hugging Face."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset

from benchmarks.real.datasets import DatasetAndArguments


def add_pixel_values(transform: Callable[[Any], Any], rows: dict[str, Any]) -> dict[str, Any]:
    rows["pixel_values"] = [transform(image.convert("RGB")) for image in rows["image"]]
    return rows


def collate_pixel_values(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    return {
        "pixel_values": torch.stack([row["pixel_values"] for row in rows]),
        "labels": torch.tensor([row["label"] for row in rows]),
    }


def image_column(folder: Path) -> DatasetAndArguments:
    from datasets import load_from_disk

    from benchmarks.real.datasets.pillow import imagenet_transform

    dataset = load_from_disk(folder)
    dataset.set_transform(partial(add_pixel_values, imagenet_transform()))
    return dataset, {"batch_size": 32, "shuffle": True, "collate_fn": collate_pixel_values}


class ProcessedImages(Dataset):
    """Image files, each through a model's own processor."""

    def __init__(self, folder: Path, processor: Callable[..., Any]) -> None:
        self.paths = sorted(folder.rglob("*.jpg"))
        self.labels = [int(path.parent.name) for path in self.paths]
        self.processor = processor

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        image = Image.open(self.paths[index]).convert("RGB")
        encoding = self.processor(images=image, return_tensors="pt")
        return {
            "pixel_values": encoding["pixel_values"].squeeze(0),
            "labels": torch.tensor(self.labels[index]),
        }


def image_processor(folder: Path) -> DatasetAndArguments:
    from transformers import ViTImageProcessor

    return ProcessedImages(folder, ViTImageProcessor()), {"batch_size": 32, "shuffle": True}


class TokenizedTexts(Dataset):
    """Labelled texts, each tokenized and padded as it is read."""

    def __init__(self, texts: list[str], labels: list[int], tokenizer: Callable[..., Any]) -> None:
        self.texts = texts
        self.labels = labels
        self.tokenizer = tokenizer

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        encoding = self.tokenizer(
            self.texts[index],
            max_length=256,
            padding="max_length",
            truncation=True,
            return_tensors="pt",
        )
        return {
            "input_ids": encoding["input_ids"].flatten(),
            "attention_mask": encoding["attention_mask"].flatten(),
            "labels": torch.tensor(self.labels[index], dtype=torch.long),
        }


def tokenized_texts(folder: Path) -> DatasetAndArguments:
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), pad_token="[PAD]", unk_token="[UNK]"
    )
    columns = json.loads((folder / "texts.json").read_text("utf-8"))
    dataset = TokenizedTexts(columns["text"], columns["label"], tokenizer)
    return dataset, {"batch_size": 32, "shuffle": True}
