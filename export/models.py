"""Example factories for `python: export/models.py:FUNCTION`. Each returns a torch.nn.Module."""

import torch
from torch import nn


def mlp() -> nn.Module:
    """inputs: {x: {shape: [batch, 256]}}"""
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 10))


def convnet() -> nn.Module:
    """inputs: {image: {shape: [batch, 3, height, width]}}, at any height and width."""
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 8, 1),
    )


class TextEncoder(nn.Module):  # type: ignore[misc]
    def __init__(self, words: int = 1000, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        tokens = self.layer(self.embedding(ids))
        weights = mask.unsqueeze(-1)
        return {"tokens": tokens, "sentence": (tokens * weights).sum(1) / weights.sum(1)}


def text_encoder() -> nn.Module:
    """inputs: {ids: {shape: [batch, length]}, mask: {shape: [batch, length]}}"""
    return TextEncoder()
