"""Pretrained weights in the Hugging Face cache are used without a request."""

import huggingface_hub.constants
import pytest
import safetensors.numpy

from oncofed_common.errors import InputError
from oncofed_common.models import pretrained
from parties import tiny_settings


def test_cached_weights_are_used_when_the_proxy_refuses(tmp_path, monkeypatch):
    def refuse_download(*_):
        raise ConnectionRefusedError

    monkeypatch.setattr(pretrained, "hf_hub_download", refuse_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    settings = tiny_settings(pretrained="example/synthetic")
    with pytest.raises(InputError, match="ConnectionRefusedError"):
        pretrained.initial_model(settings, 0)

    expected = pretrained.initial_model(tiny_settings(pretrained="random"), 1)
    tensors = safetensors.numpy.load(expected)
    repository = tmp_path / "models--example--synthetic"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    trunk = {name.removeprefix("trunk."): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(trunk, snapshot / "model.safetensors")
    assert pretrained.initial_model(settings, 0) == expected
