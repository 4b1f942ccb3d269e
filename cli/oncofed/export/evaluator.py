"""The `evaluator` of an exported MONAI bundle. MONAI's own evaluators need pytorch-ignite."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from monai.data import Dataset
from monai.inferers import Inferer
from torch import nn


@dataclass(frozen=True)
class Evaluator:
    """A bundle names this class, so it must keep its import path and its fields."""

    network: nn.Module
    inferer: Inferer
    dataset: Dataset
    device: torch.device | str
    output: str | Path

    @torch.no_grad()
    def run(self) -> None:
        """Save the probability of each image in `dataset` to `output`, as [batch, 1]."""
        network = self.network.to(self.device)
        batches = (torch.tensor(image[None], dtype=torch.float32) for image in self.dataset)
        probabilities = [self.inferer(batch.to(self.device), network) for batch in batches]
        np.save(self.output, torch.cat(probabilities).cpu().numpy())
