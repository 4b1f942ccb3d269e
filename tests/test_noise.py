import runpy

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

from oncofed_client.privacy import noise
from oncofed_client.privacy.noise import add_noise, poisson_sample


def test_chacha20_matches_rfc_8439_and_openssl(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device.type == "cpu")))
    chacha = runpy.run_module("oncofed_client.privacy.chacha")
    key, nonce = bytes(range(32)), bytes.fromhex("000000090000004a00000000")
    stream = chacha["keystream"](key, nonce, 1, 300, device).T.cpu().numpy().tobytes()
    assert stream[:16].hex() == "10f1e7e4d13b5915500fdd1fa32071c4"  # section 2.3.2
    openssl = Cipher(algorithms.ChaCha20(key, (1).to_bytes(4, "little") + nonce), None)
    assert stream == openssl.encryptor().update(bytes(300 * 64))
    chacha["require_known_answer"](device)


def test_the_kernel_compiles_for_a_gpu():
    triton = pytest.importorskip("triton")
    from oncofed_client.privacy.chacha import _fill

    types = {"initial": "*i32", "stream": "*i32", "blocks": "i32", "width": "constexpr"}
    source = triton.compiler.ASTSource(_fill, types, {"width": 256})
    assert triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]


def test_a_kernel_that_gives_wrong_words_draws_no_noise(monkeypatch):
    chacha = pytest.importorskip("oncofed_client.privacy.chacha")
    monkeypatch.setattr(chacha, "keystream", lambda *_: torch.zeros(16, 300, dtype=torch.int32))
    assert noise._gpu_generator.__wrapped__(torch.device("cpu")) is None


def test_noise_is_gaussian_with_the_stated_deviation_and_never_repeats(device):
    values = torch.full((2**21 + 5001,), 7.0, device=device)
    add_noise(values, 2.5)
    values = values.cpu()
    for part in (values[:5000], values[-5000:], values):
        assert stats.kstest(part, stats.norm(7, 2.5).cdf).pvalue > 1e-6
    assert (values - 7).abs().gt(4 * 2.5).sum() == pytest.approx(133, abs=60)
    for lag in (1, 2**15, 2**21):
        assert abs(np.corrcoef(values[:5000], values[lag : lag + 5000])[0, 1]) < 0.08
    assert device.type == "cpu" or noise._gpu_generator(torch.device("cuda", 0))


def test_the_most_extreme_words_give_finite_noise():
    uniforms = noise._signed_uniforms(torch.tensor([-(2**63), -1, 0, 2**63 - 1]))
    assert uniforms.tolist() == [2**-53 - 1, -(2**-53), 2**-53, 1 - 2**-53]
    assert uniforms.erfinv().isfinite().all()


def test_no_seed_makes_noise_or_sampling_repeat():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        add_noise(values := torch.zeros(8), 1)
        draws.append((values.tolist(), poisson_sample(200, 0.5)))
    assert draws[0][0] != draws[1][0]
    assert draws[0][1] != draws[1][1]


def test_sampling_is_poisson_at_the_accountants_rate():
    samples = [poisson_sample(50, 0.1) for _ in range(4000)]
    sizes = np.array([len(sample) for sample in samples])
    assert sizes.mean() == pytest.approx(5, abs=0.2)
    assert sizes.var() == pytest.approx(4.5, abs=0.7)
    assert np.bincount(np.concatenate(samples).astype(int)) / 4000 == pytest.approx(0.1, abs=0.03)
