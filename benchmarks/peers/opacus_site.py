"""A site's work in both peers: stock Opacus on the study's network, with the study's settings.

Only the head is exchanged. The noise is Opacus's default, which is quicker than a guarded one.
"""

import copy
import math
from functools import cache
from pathlib import Path

import safetensors.numpy
import safetensors.torch
import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

from oncofed_common.models.networks import build_classifier
from peers.job import NO_TRAINING, STORED, fixed_update

_IMAGES_AT_ONCE = 4


@cache
def initial_network(architecture, inputs):
    return build_classifier(architecture, safetensors.numpy.load_file(Path(inputs, "model")))


def initial_head(job):
    (layer,) = initial_network(job.settings.architecture, job.inputs).head
    return copy.deepcopy(layer)


@cache
def _tensors(inputs, site):
    return safetensors.torch.load_file(Path(inputs, f"site-{site}"))


def local_round(job, site, done_rounds, state):
    """The head's new state, and the weight that the site should have in the mean."""
    phase, version = divmod(done_rounds, job.settings.rounds)
    head = initial_head(job)
    if version:
        # NVFlare's decryption leaves each tensor flat.
        shaped = {name: state[name].view_as(own) for name, own in head.state_dict().items()}
        head.load_state_dict(shaped)
    if job.phases[phase] == NO_TRAINING:
        own = [tensor for _, tensor in sorted(head.state_dict().items())]
        sizes = [tensor.numel() for tensor in own]
        update = torch.from_numpy(fixed_update(site, sum(sizes)))
        for tensor, part in zip(own, update.split(sizes), strict=True):
            tensor += part.view_as(tensor)
        return head.state_dict(), 1
    patients = _train(job, site, head.requires_grad_(), version, job.phases[phase] == STORED)
    return head.state_dict(), patients


def _train(job, site, head, version, is_stored):
    settings, tensors = job.settings, _tensors(job.inputs, site)
    network, labels = initial_network(settings.architecture, job.inputs), tensors["labels"]
    cases = TensorDataset(tensors["features" if is_stored else "images"], labels)
    rate = settings.learning_rate * (1 + math.cos(math.pi * version / settings.rounds)) / 2
    private, optimiser, loader = PrivacyEngine().make_private(
        module=head.train(),
        optimizer=torch.optim.Adam(head.parameters(), rate, weight_decay=settings.weight_decay),
        data_loader=DataLoader(cases, batch_size=settings.batch_size),
        noise_multiplier=job.noise_multipliers[site],
        max_grad_norm=settings.clip_norm,
    )
    class_weights = 0.5 / torch.stack([1 - labels.mean(), labels.mean()])
    for _ in range(settings.local_epochs):
        for inputs, truth in loader:
            if not is_stored:
                inputs = torch.cat(list(map(network.features, inputs.split(_IMAGES_AT_ONCE))))
            logits = private(network.head_inputs(inputs))[:, 0]
            optimiser.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(
                logits, truth, class_weights[truth.long()]
            ).backward()
            optimiser.step()
    return len(labels)
