import pytest
import safetensors.torch
import torch
from monai.networks.nets.resnet import resnet50

from oncofed.changes import parse_changes
from oncofed_common.errors import InputError
from oncofed_common.models import pretrained
from oncofed_common.models.pretrained import initial_model
from oncofed_common.models.resnet3d import ResNet3d, _area_means, inflate
from oncofed_common.models.resnet3d_trunk import Trunk
from oncofed_common.settings import Settings
from oncofed_common.tasks import resolve_settings
from parties import tiny_settings


def test_the_papers_network_has_its_size_and_only_group_norm():
    model = ResNet3d(resolve_settings("lung-nodule", "paper", {}).architecture)
    assert sum(parameter.numel() for parameter in model.trunk.parameters()) == 46_155_072
    assert len(model.trained_parameters()) == len(list(model.parameters()))
    norms = {type(module) for module in model.modules() if "Norm" in type(module).__name__}
    assert norms == {torch.nn.GroupNorm}
    volumes = torch.randn(1, 1, 16, 32, 32)
    last_means = model.trunk(volumes)[-1].mean(dim=(2, 3, 4))
    torch.testing.assert_close(model.features(volumes), last_means)
    shapes = []
    model.trunk.layer4.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    model.to("meta")(torch.empty(1, 1, 64, 128, 128, device="meta"))
    assert shapes == [(1, 2048, 2, 4, 4)]


def test_peak_pooling_sees_a_lesion_anywhere_in_the_organ_and_none_outside():
    model = ResNet3d(resolve_settings("lung-ct", None, {}).architecture)
    model.trunk.layer1.register_forward_hook(lambda *_: maps)  # stands in for the trunk's output
    volumes = torch.zeros(1, 2, 16, 16, 16)
    volumes[:, 1, :8] = 0.9  # as augmentation scales it
    features = []
    for cell in ((0, 0, 0), (1, 2, 3), (3, 2, 3)):
        maps = torch.zeros(1, 256, 4, 4, 4)
        maps[0, 7, *cell] = 50
        features.append(model.extract_trunk_features(volumes)[0, 7].item())
    assert features == pytest.approx([31**0.5 * 255 / 256] * 2 + [0], abs=1e-3)


def test_trainable_all_means_the_whole_network_and_changes_still_win():
    settings = resolve_settings("lung-nodule", None, {"trainable": "all", "dropout": 0.1})
    assert (settings.stages, settings.learning_rate, settings.dropout) == (4, 1e-4, 0.1)


def test_an_inflated_kernel_sees_a_stack_of_one_grey_slice_as_the_2d_kernel_did():
    kernel, image = torch.randn(4, 3, 7, 7), torch.randn(1, 1, 9, 9)
    inflated = inflate(kernel, torch.Size((4, 1, 7, 7, 7)))
    torch.testing.assert_close(
        torch.conv3d(image[:, :, None].expand(1, 1, 7, 9, 9), inflated)[:, :, 0],
        torch.conv2d(image.expand(1, 3, 9, 9), kernel),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.parametrize("channels", [2, 4])
def test_equal_channels_are_seen_as_grey_and_unequal_ones_differ(channels):
    kernel = torch.randn(4, 3, 7, 7)
    several, grey = (inflate(kernel, torch.Size((4, count, 7, 7, 7))) for count in (channels, 1))
    torch.testing.assert_close(several.sum(dim=1, keepdim=True), grey)
    assert not torch.allclose(several[:, 0], several[:, -1])
    with pytest.raises(InputError, match="the task decides 'channels'"):
        tiny_settings(channels=channels)


def test_a_local_medicalnet_style_file_is_loaded_whole_or_refused(tmp_path):
    trunk = ResNet3d(tiny_settings().architecture).trunk
    saved = {f"module.{name}": torch.rand_like(t) for name, t in trunk.state_dict().items()}
    path = tmp_path / "weights.pth"
    torch.save({"state_dict": saved}, path)
    loaded = safetensors.torch.load(initial_model(tiny_settings(pretrained=str(path)), 0))
    assert all(torch.equal(loaded[name.replace("module", "trunk")], t) for name, t in saved.items())
    del saved["module.layer1.2.bn3.bias"]
    torch.save(saved, path)
    with pytest.raises(InputError, match=r"no usable 'layer1\.2\.bn3\.bias'"):
        initial_model(tiny_settings(pretrained=str(path)), 0)


def test_weights_that_cannot_be_had_never_become_random_ones(tmp_path, monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(pretrained, "hf_hub_download", offline)
    (tmp_path / "junk.safetensors").write_text("junk")
    torch.save(print, tmp_path / "code.pt")
    for source in ("example/not-cached", "missing.pth", *map(str, tmp_path.iterdir())):
        with pytest.raises(InputError, match="cannot be loaded"):
            initial_model(tiny_settings(pretrained=source), 0)


NUMBERS = [
    name
    for name, field in Settings.model_fields.items()
    if field.annotation in (int, float) and name != "channels"
]


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "many"])
def test_every_number_refuses_negative_and_non_finite_values(value):
    assert len(NUMBERS) > 15
    for name in NUMBERS:
        with pytest.raises(InputError, match=f"{name} = '{value}' is refused"):
            tiny_settings(**{name: value})


def test_settings_as_people_type_them():
    typed = ["Local-Epochs = 3", "input_size=32x32x8", "head_widths=[64, 32]", "privacy=off"]
    settings = tiny_settings(**parse_changes(typed))
    assert (settings.local_epochs, settings.input_size) == (3, (32, 32, 8))
    assert (settings.head_widths, settings.privacy) == ((64, 32), False)
    with pytest.raises(InputError, match="Did you mean 'epsilon'"):
        tiny_settings(epsilom=1)


def test_the_organs_share_of_each_cell_equals_adaptive_pooling():
    mask, size = torch.rand(2, 1, 18, 24, 21), torch.Size([5, 6, 6])
    expected = torch.nn.functional.adaptive_avg_pool3d(mask, size)
    torch.testing.assert_close(_area_means(mask, size), expected)


def test_the_trunk_equals_monais_resnet_50():
    theirs = resnet50(
        n_input_channels=2, conv1_t_stride=2, feed_forward=False, bias_downsample=False
    )
    for name, layer in list(theirs.named_modules()):
        if isinstance(layer, torch.nn.BatchNorm3d):
            theirs.set_submodule(name, norm := torch.nn.GroupNorm(32, layer.num_features))
            torch.nn.init.uniform_(norm.weight)
    ours, volumes = Trunk(2, 4, has_adapters=False), torch.rand(1, 2, 20, 40, 33)
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours(volumes)[-1].mean(dim=(2, 3, 4)), theirs(volumes))
