"""The study's initial model: pretrained weights in its network."""

import re
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from torch import Tensor

from oncofed_common.errors import InputError
from oncofed_common.models.networks import new_classifier
from oncofed_common.settings import Settings

RANDOM = "random"
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_HUB_FILE = "model.safetensors"
_MAX_TIMEOUT_SECONDS = 86_400
_FIX = "Set pretrained= to a file of this network's weights, or to a Hugging Face name."


def initial_model(settings: Settings, seed: int) -> bytes:
    """As safetensors. The seed sets only the layers that have no pretrained weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = new_classifier(settings.architecture)
    if settings.pretrained != RANDOM:
        source = model.pretrained_tensors(_read_weights(settings.pretrained))
        for name, target in model.trunk.state_dict().items():
            if ".adapter." in name:
                continue
            fitted = source.get(name)
            if fitted is None or fitted.shape != target.shape or not fitted.isfinite().all():
                raise InputError(
                    f"pretrained = '{settings.pretrained}' has no usable '{name}' of shape "
                    f"{list(target.shape)}. {_FIX}"
                )
            target.copy_(fitted)
    return safetensors.torch.save(model.state_dict())


def _fetch_hub_weights(repository: str) -> Path:
    """Use the cached file without any request, since a hospital's proxy may refuse it."""
    cached = try_to_load_from_cache(repository, _HUB_FILE)
    if isinstance(cached, str):
        return Path(cached)
    # The hub's client overflows on a timeout of over 24 days, which stands for "none" in some
    # environments' HF_HUB_ETAG_TIMEOUT.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    return Path(hf_hub_download(repository, _HUB_FILE))


def _read_weights(source: str) -> dict[str, Tensor]:
    path = Path(source).expanduser()
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and path.suffix not in _FILE_SUFFIXES
    try:
        if is_hub_name and not path.exists():
            path = _fetch_hub_weights(source)
        if path.suffix == ".safetensors":
            tensors = safetensors.torch.load_file(path)
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            tensors = saved.get("state_dict", saved)
        # MedicalNet's files were saved from inside a DataParallel wrapper.
        return {name.removeprefix("module."): tensor.float() for name, tensor in tensors.items()}
    except Exception as error:  # the hub and both loaders raise many unrelated types
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise InputError(f"pretrained = '{source}' cannot be loaded ({reason}). {_FIX}") from None
