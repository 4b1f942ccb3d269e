import tracemalloc
from compression import zstd

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oncofed_common.arrays import pack_bits, unpack_bits
from oncofed_common.codec import entropy
from oncofed_common.codec.blocks import Blocks
from oncofed_common.codec.quantisation import (
    quantise,
    quantise_scores,
    score_step,
    take,
    value_steps,
)
from oncofed_common.codec.update import SparseUpdate
from oncofed_common.envelope import pack, unpack
from oncofed_common.errors import ProtocolError

layouts = st.builds(
    Blocks,
    st.lists(st.integers(1, 900), min_size=1, max_size=6).map(tuple),
    st.sampled_from([0.1, 0.5, 1.0]),
    st.integers(5, 500),
)
randoms = st.integers(0, 2**32).map(np.random.default_rng)


@given(st.integers(1, 60), st.data())
def test_bit_packing_is_one_little_endian_integer(bits, data):
    values = data.draw(st.lists(st.integers(0, 2**bits - 1), min_size=1, max_size=50))
    packed = pack_bits(np.array(values), bits)
    assert int.from_bytes(packed, "little") == sum(v << bits * i for i, v in enumerate(values))
    assert unpack_bits(packed, len(values), bits).tolist() == values


@pytest.mark.parametrize("bits", [1, 3, 16, 17, 52, 59, 60])
def test_long_vectors_pack_as_they_do_bit_by_bit(bits):
    values = np.random.default_rng(0).integers(0, 2**bits, 70_001)
    expected = np.packbits(values[:, None] >> np.arange(bits) & 1, bitorder="little").tobytes()
    assert pack_bits(values, bits) == expected
    assert np.array_equal(unpack_bits(expected, len(values), bits), values)


@given(st.integers(8, 15), st.integers(1, 300_000), randoms)
def test_entropy_coding_loses_nothing_and_never_costs_much(bits, count, random):
    values = random.integers(0, 2**bits, count)
    coded = entropy.compress(values, bits)
    assert np.array_equal(entropy.decompress(coded, count, bits), values)
    assert len(coded) < count * max(bits, 9) / 8 + 32


@pytest.mark.parametrize(("is_widest", "bits"), [(False, 6.4), (True, 9.2)])
def test_the_download_is_small_for_noise_and_for_the_widest_sums(is_widest, bits):
    """The sums are widest if the sites agree, and the mask holds all of their energy."""
    blocks, weights = Blocks((1_000_000,), 0.1, 100), dict.fromkeys("abcde", 1.0)
    residuals = np.random.default_rng(0).standard_normal((5, blocks.values), "f4")
    if is_widest:
        residuals[:] = residuals[0] * (np.arange(blocks.values) < 100_000)
    mask = blocks.top_mask(-np.arange(blocks.count))
    steps = value_steps(blocks, {"a": blocks.tensor_rms(residuals[0])}, weights)
    sums = sum(take(blocks, mask, steps, residual, 1) for residual in residuals)
    assert len(SparseUpdate.of_sum(weights, steps, mask, weights, sums).sums) * 8 < bits * len(sums)


def test_coded_values_of_another_size_are_refused_before_they_fill_memory():
    coded = entropy.compress(np.arange(1000), 11)
    bombs = [entropy.compress(np.zeros(2**21, np.int64), 11), zstd.compress(bytes(2**24))]
    malformed = (b"", b"garbage", coded[:-1], coded + b"0")
    tracemalloc.start()
    try:
        for damaged in (*malformed, pack_bits(np.arange(1000), 11), *bombs):
            with pytest.raises(ProtocolError):
                entropy.decompress(damaged, 1000, 11)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_stored_update_that_is_only_bit_packed_gives_the_same_bits():
    blocks, random = Blocks((3000, 200), 0.1, 100), np.random.default_rng(0)
    mask, scales = blocks.top_mask(np.arange(100)), (0.3, 0.007)
    sums, start = random.integers(-635, 636, 320), random.standard_normal(3200, "f4")
    expected = start.copy()
    expected[-320:] += sums.astype("f4") * np.repeat(np.float32(scales), (120, 200))
    stored = {"mask": mask, "contributors": 5, "scales": scales, "sums": pack_bits(sums + 635, 11)}
    weights = dict.fromkeys("abcde", 0.0) | {"a": 1.0}
    coded = SparseUpdate.of_sum(weights, scales, mask, weights, sums)
    for packed in (msgpack.packb(stored), pack(coded)):
        model = start.copy()
        unpack(SparseUpdate, packed).apply(blocks, model)
        assert model.tobytes() == expected.tobytes()


@given(layouts, randoms)
def test_scores_and_rms_are_the_plain_norms(blocks, random):
    residual, sensitivities = random.random((2, blocks.values), "f4")
    squares, starts = np.square(residual, dtype="f8"), range(0, blocks.values, blocks.size)
    for weighting, terms in ((None, squares), (sensitivities, squares * sensitivities)):
        expected = [terms[start : start + blocks.size].sum() ** 0.5 for start in starts]
        np.testing.assert_allclose(blocks.scores(residual, weighting), expected, rtol=1e-5)
    expected = [tensor.mean() ** 0.5 for tensor in np.split(squares, blocks.tensor_ends[:-1])]
    np.testing.assert_allclose(blocks.tensor_rms(residual), expected, rtol=1e-5)


def test_taking_a_long_residual_is_quantising_it_at_once():
    blocks, random = Blocks((30_001, 20_000), 0.5, 500), np.random.default_rng(0)
    residual = random.standard_normal(blocks.values, "f4")
    rms = [np.square(tensor, dtype="f8").mean() ** 0.5 for tensor in np.split(residual, [30_001])]
    np.testing.assert_allclose(blocks.tensor_rms(residual), rms, rtol=1e-5)
    mask, left = blocks.top_mask(random.integers(0, 99, blocks.count)), residual.copy()
    indices, steps = blocks.indices(mask), (0.01, 0.1)
    sent, left[indices] = quantise(residual[indices], blocks.spread(steps, indices), 0.7)
    assert np.array_equal(take(blocks, mask, steps, residual, 0.7), sent)
    assert np.array_equal(residual, left)


@given(layouts, randoms)
def test_the_mask_is_the_top_blocks_with_ties_by_index(blocks, random):
    scores = random.integers(-3, 3, blocks.count)
    best = sorted(range(blocks.count), key=lambda block: (-scores[block], block))[: blocks.kept]
    expected = [index for index in range(blocks.values) if index // blocks.size in best]
    assert blocks.indices(blocks.top_mask(scores)).tolist() == expected
    assert blocks.count <= 2 * blocks.values_per_ciphertext


@given(layouts, randoms, st.lists(st.floats(0.01, 100), min_size=2, max_size=7))
def test_the_update_is_the_weighted_mean_of_what_left_the_residuals(blocks, random, sizes):
    weights = {f"site-{i}": size for i, size in enumerate([*sizes, 0.0, 50.0])}
    contributors = list(weights)[:-1]  # the last was announced, and dropped out
    residuals = {site: random.normal(size=blocks.values).astype("f4") for site in weights}
    step = score_step([blocks.scores(residual).max() for residual in residuals.values()])
    mask = blocks.top_mask(sum(quantise_scores(blocks.scores(r), step) for r in residuals.values()))
    indices = blocks.indices(mask)
    steps = value_steps(blocks, {s: blocks.tensor_rms(r) for s, r in residuals.items()}, weights)

    sums, expected = 0, np.zeros(blocks.values)
    for site in contributors:
        own_steps, relative = blocks.spread(steps, indices), weights[site] / max(weights.values())
        sent, kept = quantise(residuals[site][indices], own_steps, relative)
        assert np.abs(sent).max() <= 127
        assert np.all((np.abs(kept) * relative <= own_steps * 0.501) | (np.abs(sent) == 127))
        sums += sent
        expected[indices] += (residuals[site][indices] - kept) * weights[site] / sum(sizes)

    model = np.zeros(blocks.values, "f4")
    update = SparseUpdate.of_sum(weights, steps, mask, contributors, sums)
    unpack(SparseUpdate, pack(update)).apply(blocks, model)
    np.testing.assert_allclose(model, expected, atol=1e-5)


def test_error_feedback_delivers_everything_in_the_end():
    blocks = Blocks((3000, 200), 0.1, 100)
    update = np.random.default_rng(0).standard_t(3, blocks.values).astype("f4")
    residual, delivered = update.copy(), np.zeros_like(update)
    for _ in range(30):
        scores = blocks.scores(residual)
        indices = blocks.indices(blocks.top_mask(quantise_scores(scores, score_step(scores))))
        steps = blocks.spread(
            value_steps(blocks, {"a": blocks.tensor_rms(residual)}, {"a": 1}), indices
        )
        sent, residual[indices] = quantise(residual[indices], steps, 1)
        delivered[indices] += sent * steps
    np.testing.assert_allclose(delivered, update, atol=1e-3)


def test_a_mask_of_another_size_is_refused():
    blocks = Blocks((3200,), 0.1, 100)
    for mask in (blocks.full_mask(), b""):
        with pytest.raises(ProtocolError):
            blocks.indices(mask)


@pytest.mark.parametrize(("head_values", "first"), [(40, [0, 1, 92]), (200, [90, 91, 92])])
def test_a_small_head_is_sent_whatever_its_scores(head_values, first):
    blocks = Blocks((head_values, 3200 - head_values), 0.1, 100, head_values)
    assert (blocks.indices(blocks.top_mask(np.arange(100)))[::32] // 32)[:3].tolist() == first


def test_blocks_are_ranked_by_what_the_loss_depends_on():
    blocks, residual = Blocks((64,), 0.5, 32), np.repeat(np.float32([2, 1]), 32)
    assert blocks.scores(residual) == pytest.approx([2 * 32**0.5, 32**0.5])
    sensitivities = np.repeat(np.float32([0.01, 1]), 32)
    assert blocks.scores(residual, sensitivities) == pytest.approx([0.2 * 32**0.5, 32**0.5])
