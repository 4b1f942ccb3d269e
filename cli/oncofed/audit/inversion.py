"""Gradient inversion: seeking the image that gives an observed gradient (Geiping et al. 2020).

The attacker is given more than any party has: one image's gradient alone, its label, and the noise
averaged over every step in which the patient took part.
"""

import io
import math
from base64 import b64encode
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image as Picture
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate, normalize

from oncofed.audit.target import Target
from oncofed_client.cohort import Images
from oncofed_client.privacy.noise import add_noise
from oncofed_client.training.inputs import as_batch
from oncofed_client.training.network import Network
from oncofed_common.documents import Record

_STEPS = 80
_COARSENESS = 4  # the search is over a grid this much coarser, which keeps the image smooth
_FEWEST_CELLS = 16
_LINE_UP = 100
_SIDE = 192


class Reconstruction(Record):
    picture: str
    correlation: float  # with the true image's values
    rank: int  # of the true image in a line-up, by likeness to the reconstruction


class Victim(Record):
    picture: str
    run: Reconstruction
    control: Reconstruction


class Inversion(Record):
    line_up: int
    victims: tuple[Victim, ...]

    @property
    def control_succeeds(self) -> bool:
        return 2 * sum(victim.control.rank == 1 for victim in self.victims) > len(self.victims)


def invert_gradients(target: Target, count: int, advance: Callable[[], None]) -> Inversion:
    network, random = target.delivered(), np.random.default_rng(0)
    patients = target.patients("train")
    chosen = random.permutation(len(patients))[: max(_LINE_UP, count)]
    keys = [Images.of([patients[at]]).keys[0] for at in chosen]
    line_up = _traits(network, network.features(keys).nan_to_num().to(network.weights))
    centre = line_up.mean(dim=0)
    stranger = as_batch(next(filter(None, map(target.load_sample, reversed(keys)))), network.model)
    mechanism, victims = target.training()[0], []
    steps = mechanism.steps * mechanism.sample_rate * network.settings.rounds
    for place, key in enumerate(keys[:count]):
        if (sample := target.load_sample(key)) is None:
            continue
        image, found = as_batch(sample, network.model), []
        for noise in (mechanism.noise_multiplier / math.sqrt(steps), 0):
            observed = normalize(_gradient(network, image).detach(), dim=0)  # in clipping norms
            add_noise(observed, noise)
            guess = _search(network, observed, stranger)
            likeness = cosine_similarity(
                line_up - centre, _traits(network, network.model.steady_features(guess)) - centre
            )
            pair = torch.stack(
                [_values(network, image).flatten(), _values(network, guess).flatten()]
            )
            found.append(
                Reconstruction(
                    picture=_picture(network, guess),
                    correlation=float(torch.corrcoef(pair)[0, 1].nan_to_num()),
                    rank=int((likeness >= likeness[place]).sum()),
                )
            )
            advance()
        victims.append(Victim(picture=_picture(network, image), run=found[0], control=found[1]))
    return Inversion(line_up=len(keys), victims=tuple(victims))


def _traits(network: Network, features: Tensor) -> Tensor:
    return normalize(network.model.head_inputs(features))


def _gradient(network: Network, image: Tensor) -> Tensor:
    """Of the logit. The loss's differs by a factor, whose sign the label gives away."""
    model, is_frozen = network.model.eval(), network.settings.trainable == "head"
    logit = model.classify((model.steady_features if is_frozen else model.features)(image)).sum()
    parts = torch.autograd.grad(logit, network.parameters, create_graph=True)
    return torch.cat([part.flatten() for part in parts])


def _search(network: Network, observed: Tensor, like: Tensor) -> Tensor:
    """Of `like`, another patient's image, it takes only the shape, and an organ's mask."""
    channels, size, is_patch = network.settings.channels, like.shape[2:], like.ndim == 4
    generator = torch.Generator().manual_seed(0)
    coarse = [
        min(max(side // (_COARSENESS // (1 + is_patch)), _FEWEST_CELLS), side) for side in size
    ]
    grid = (0.1 * torch.randn(1, channels, *coarse, generator=generator)).to(like).requires_grad_()

    # A volume's measurements are an input of their own, so the search covers them too.
    measurement_channel = torch.zeros_like(like[:, channels + 1 :], requires_grad=True)

    def image() -> Tensor:
        values = interpolate(grid, size, mode="bilinear" if is_patch else "trilinear")
        if is_patch:
            return values.sigmoid()
        organ = like[:, channels : channels + 1]
        return torch.cat([2 * values.tanh(), organ, measurement_channel], dim=1)

    unknowns = [grid] if is_patch else [grid, measurement_channel]
    optimiser = torch.optim.Adam(unknowns)
    for step in range(_STEPS):
        optimiser.param_groups[0]["lr"] = 0.2 * (1 - step / _STEPS)
        # In logarithms, so that the search goes on when the match is already close.
        loss = (1.0001 - cosine_similarity(_gradient(network, image()), observed, dim=0)).log()
        roughness = sum(grid.diff(dim=axis).abs().mean() for axis in range(2, grid.ndim))
        optimiser.zero_grad()
        torch.autograd.backward(loss + 0.3 * roughness, inputs=unknowns)
        optimiser.step()
    return image().detach()


def _values(network: Network, image: Tensor) -> Tensor:
    return image[0, : network.settings.channels].cpu()


def _picture(network: Network, image: Tensor) -> str:
    """A patch, or a volume's middle axial slice."""
    values = _values(network, image)
    is_patch = values.ndim == 3
    shown = (
        values.permute(1, 2, 0)
        if is_patch
        else (values[0, values.shape[1] // 2].flip(0, 1) + 2) / 4
    )
    picture, file = Picture.fromarray((255 * shown.clamp(0, 1)).byte().numpy()), io.BytesIO()
    picture.resize((_SIDE, _SIDE), Picture.Resampling.BICUBIC).save(file, "PNG")
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
