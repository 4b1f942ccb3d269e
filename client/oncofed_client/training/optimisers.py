"""The local optimisers. Each only works further on a gradient that is already private."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from oncofed_common.arrays import Floats

if TYPE_CHECKING:
    from oncofed_common.settings import Settings

MIME_MOMENTUM = 0.9


class Optimiser:
    """Adam or SGD on a cosine schedule over the whole study, or Mime Lite.

    Mime Lite (Karimireddy et al. 2021) steps by lr((1 - b) g + b m), where the server's momentum m
    stays fixed for a round. The mean of K such steps over the sites is the global update, and also
    -lr K times the next m. So each site has m from that update, and sends no second gradient.
    """

    def __init__(
        self,
        weights: Tensor,
        settings: Settings,
        state: dict[str, Floats],
        last_update: Floats | None,
        steps: int,
    ) -> None:
        self._weights, self._settings, self._steps = weights, settings, steps
        kind = torch.optim.Adam if settings.optimiser == "adam" else torch.optim.SGD
        self._inner = kind([weights], weight_decay=settings.weight_decay, fused=True)
        self._inner.state[weights] = {
            name: torch.from_numpy(array).to(weights.device) for name, array in state.items()
        }
        self._momentum = MIME_MOMENTUM * (settings.optimiser == "mime-lite")
        self._drift = None
        if self._momentum and last_update is not None:
            self._drift = torch.from_numpy(last_update).to(weights) * (self._momentum / steps)

    def step(self, gradient: Tensor, version: int, step: int) -> None:
        progress = (version + step / self._steps) / self._settings.rounds
        rate = self._settings.learning_rate * _cosine(progress)
        self._inner.param_groups[0]["lr"] = rate * (1 - self._momentum)
        self._weights.grad = gradient
        self._inner.step()
        self._inner.zero_grad()
        if self._drift is not None:
            self._weights += self._drift

    def state(self) -> dict[str, Floats]:
        return {name: t.cpu().numpy() for name, t in self._inner.state[self._weights].items()}


def sensitivities(state: dict[str, Floats]) -> Floats | None:
    """Each weight's mean squared gradient, where the optimiser keeps it. It is already private."""
    return state.get("exp_avg_sq")


def carried_share(version: int, rounds: int) -> float:
    """Of the residual, as it enters this version's training.

    It shrinks with the learning rate. Otherwise the last rounds, whose own updates are small,
    would send the stale sum of the first ones, and undo the fine tuning.
    """
    return _cosine((version + 0.5) / rounds) / _cosine((version - 0.5) / rounds)


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
