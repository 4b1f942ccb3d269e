import subprocess
import sys
from types import SimpleNamespace

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import example, given
from torch.nn.functional import binary_cross_entropy_with_logits

import training as benchmark
from oncofed_client.training.clipping import norms
from oncofed_client.training.convolution import OneImageConvolution
from oncofed_client.training.flat import flatten_weights
from oncofed_client.training.group_norm import ChannelsLastGroupNorm
from oncofed_client.training.lane import Piece
from oncofed_client.training.lanes import Lanes
from oncofed_client.training.working_copy import trunk_precision, working_copy
from oncofed_common.models.networks import new_classifier
from oncofed_common.tasks import resolve_settings

SMALL = {
    "mobilenet": {"input_size": (32, 32), "pooling": "pyramid", "stages": 3, "head_widths": (4,)},
    "resnet3d": {"input_size": (32, 32, 16), "stages": 1, "head_widths": (4,)},
}


def model_of(network, device, **changes):
    torch.manual_seed(0)
    settings = benchmark.PAPER[network] | SMALL[network] | {"dropout": 0} | changes
    model = new_classifier(SimpleNamespace(**settings)).to(device)
    torch.backends.cudnn.allow_tf32 = False
    return model, flatten_weights(model)


def piece(model, images=1):
    shape = (images, model.architecture.channels, *reversed(model.architecture.input_size))
    return Piece(torch.rand(shape), torch.randint(2, (images,)), torch.rand(images))


def plain_gradient(model, pieces):
    parameters, loss = model.trained_parameters(), 0
    for own in pieces:
        inputs, labels, weights = (part.to(parameters[0]) for part in own)
        loss += binary_cross_entropy_with_logits(model(inputs), labels, weights, reduction="sum")
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters)]).cpu()


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("network", "sizes"), [("mobilenet", (4, 1)), ("resnet3d", (1, 1))])
def test_lanes_add_each_clipped_gradient_once_as_the_weights_move(
    network, sizes, device, three_threads
):
    model, weights = model_of(network, device)
    lanes = Lanes(model, torch.float32)
    for count in (10, 3, 0):
        patients = [[piece(model, n) for n in sizes[: 1 + p % 2]] for p in range(count)]
        gradients = [plain_gradient(model, pieces) for pieces in patients]
        clip = float(gradients[0].norm()) if count else 1
        expected = sum(g * min(1, clip / g.norm()) for g in gradients) + 0 * weights.cpu()
        broken = [piece(model)._replace(loss_weights=torch.tensor([torch.inf]))]
        found = lanes.clipped_sum([broken, [], *patients], clip).cpu()
        assert (found - expected).norm() <= 0.01 * expected.norm()
        weights *= 1.1
    assert torch.get_num_threads() == 3


@pytest.mark.parametrize("network", SMALL)
def test_every_lane_rounds_a_patient_alike_whoever_came_before(network, device, three_threads):
    model, _ = model_of(network, device)
    lanes, patient = Lanes(model), [piece(model)]
    sums = [lanes.clipped_sum([*[[]] * place, patient], 1) for place in (9, *range(9))]
    spoilt = [patient[0]._replace(inputs=patient[0].inputs * torch.nan)]
    sums.append(lanes.clipped_sum([*[spoilt] * 8, patient], 1))
    assert sums[0].any()
    assert all(torch.equal(found, sums[0]) for found in sums)


def test_dropout_is_fresh_for_each_pass_and_keeps_the_mean(device):
    model, _ = model_of("mobilenet", device, dropout=0.25, head_widths=(2000,))
    lanes, patient = Lanes(model), [piece(model)]
    with torch.no_grad():
        hidden = model.head[0](model.features(patient[0].inputs.to(device)))[0].relu()
    start = 2000 * (1 + model.width)  # of the last layer's bias, which its weights follow
    masks = []
    for _ in range(2):
        torch.manual_seed(0)
        gradient = lanes.clipped_sum([patient], torch.inf)[start : start + 2001]
        masks.append((gradient[1:] / gradient[0] / hidden)[hidden > 1e-3])
        assert masks[-1].mean().item() == pytest.approx(1, abs=0.1)
        assert masks[-1].max().item() == pytest.approx(1 / 0.75, rel=0.01)
    assert 0.25 < ((masks[0] > 0) != (masks[1] > 0)).float().mean() < 0.5


@pytest.mark.parametrize(
    "size", [(16, 16, 16), (48, 32, 16), (32, 32, 64), (64, 64, 64), (20, 14, 10)]
)
def test_each_convolution_of_the_working_copy_is_right_at_its_precision(size, device):
    model, _ = model_of("resnet3d", device, input_size=size, stages=4)
    twin, checked = working_copy(model, trunk_precision(model)), set()

    def check(layer, inputs, output):
        if (kind := (inputs[0].shape, layer.weight.shape, layer.stride)) in checked:
            return
        checked.add(kind)
        maps, upstream = inputs[0].detach().requires_grad_(), torch.randn_like(output)
        exact = [t.detach().float().contiguous().requires_grad_() for t in (maps, layer.weight)]
        plain = torch.conv3d(*exact, None, layer.stride, layer.padding)
        expected = plain, *torch.autograd.grad(plain, exact, upstream.float())
        found = output, *torch.autograd.grad(layer.forward(maps), (maps, layer.weight), upstream)
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours - theirs).norm() <= 0.01 * theirs.norm(), kind

    for layer in twin.modules():
        if isinstance(layer, torch.nn.Conv3d):
            layer.register_forward_hook(check)
    twin(piece(model).inputs.to(device))
    assert len(checked) > 20


@given(
    st.tuples(
        st.sampled_from([1, 2, 3, 4, 5, 8, 13, 32]), *[st.sampled_from([1, 2, 7, 10, 33])] * 2
    ),
    st.sampled_from([1, 3, 7]),
    st.integers(1, 2),
    st.integers(1, 3),
)
@example((8, 10, 7), 3, 1, 2)
@example((32, 33, 33), 7, 2, 3)
@example((1, 10, 7), 7, 2, 1)
def test_every_form_of_the_convolution_equals_torchs_in_float64(size, side, stride, channels):
    torch.manual_seed(0)
    layer = OneImageConvolution(channels, 4, side, stride, side // 2, bias=False)
    layer.to(memory_format=torch.channels_last_3d)
    inputs = torch.randn(1, *size, channels).movedim(-1, 1).requires_grad_(), layer.weight
    doubles = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output, exact = layer(inputs[0]), torch.conv3d(*doubles, None, stride, side // 2)
    upstream = torch.randn_like(exact)
    found = output, *torch.autograd.grad(output, inputs, upstream.float())
    expected = exact, *torch.autograd.grad(exact, doubles, upstream)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize("shape", [(8, 3, 5, 4), (64, 1, 1, 1)])
def test_the_channels_last_norm_is_group_norm(shape, device):
    torch.manual_seed(0)
    layer = ChannelsLastGroupNorm(4, shape[0], device=device)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    maps = 3 + 2 * torch.randn(1, *shape, device=device)
    maps = maps.contiguous(memory_format=torch.channels_last_3d).requires_grad_()
    upstream = torch.randn_like(maps)
    ours, theirs = (
        (output, *torch.autograd.grad(output, (maps, *layer.parameters()), upstream))
        for output in (layer(maps), torch.nn.GroupNorm.forward(layer, maps))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@given(st.integers(1, 100_000), st.floats(-12, 12), st.booleans())
def test_a_norm_is_never_too_low(size, exponent, is_flat):
    values = torch.rand(size, generator=torch.Generator().manual_seed(size))
    values = (values[:1].expand(size) if is_flat else values) * 10**exponent
    assert 1 <= norms(values) / values.double().norm() < 1.0001


@pytest.mark.parametrize(
    ("network", "task"), [("resnet3d", "lung-ct"), ("mobilenet", "lymph-node")]
)
def test_the_benchmark_has_the_paper_presets_settings(network, task):
    assert benchmark.PAPER[network].items() <= dict(resolve_settings(task, "paper", {})).items()


def test_the_training_benchmark_imports_none_of_the_products_other_libraries():
    absent = ["cryptography", "flwr", "msgpack", "pydantic", "pydicom", "SimpleITK", "tenseal"]
    program = (
        f"import sys; sys.path[:0] = {sys.path}; sys.modules.update(dict.fromkeys({absent})); "
        "import training, oncofed_common.models.resnet3d"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
