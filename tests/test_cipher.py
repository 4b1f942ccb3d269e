from functools import reduce
from itertools import combinations
from operator import add

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tenseal import sealapi

from oncofed_common.errors import ProtocolError
from oncofed_common.secure_sum import sampling, shamir
from oncofed_common.secure_sum.cipher import (
    Ciphertext,
    DecryptionError,
    SecretKey,
    centred,
    decrypt,
    encrypt,
    remove_pad,
)
from oncofed_common.secure_sum.parameters import DEGREE, GUARD_PRIME, Parameters, parameters_for
from oncofed_common.secure_sum.ring import ring_for

CONTEXT = bytes(32)
FIVE = parameters_for(5)


def encrypt_all(vectors, threshold):
    parameters = parameters_for(len(vectors))
    ciphertexts, keys = zip(*(encrypt(parameters, CONTEXT, v) for v in vectors), strict=True)
    shares = [shamir.split(key, sites=len(vectors), threshold=threshold) for key in keys]
    return ciphertexts, keys, shares


def summed_key(shares, contributors, decryptors):
    return shamir.combine(
        {j + 1: reduce(add, (shares[i][j] for i in contributors)) for j in decryptors}
    )


@pytest.fixture(scope="module")
def small():
    vectors = np.random.default_rng(0).integers(-127, 128, (5, 1000))
    ciphertexts, keys, shares = encrypt_all(vectors, threshold=4)
    return reduce(add, ciphertexts), ciphertexts, keys, shares


def test_parameters_and_public_polynomials_match_known_answers():
    assert (
        Parameters(
            1271,
            (3316864672972801, 3316864673415169, 3316864674004993, 2609650188289),
            (5, 5, 5, 4),
        )
        == FIVE
    )
    assert parameters_for(50) == Parameters(
        12701, (26022658600026113, 26022658600108033, 26022658600419329, 161415169), (4, 4, 4, 2)
    )
    assert sampling.public_residues(CONTEXT, 0, 3, GUARD_PRIME).tolist() == [57585, 27493, 51997]
    assert sampling.public_residues(CONTEXT, 1, 1, FIVE.primes[1]).tolist() == [1841893582053907]
    table = sampling.magnitude_table()
    assert (len(table), *table[:2]) == (73, 459949134171706403, 1372688697396575690)


def test_full_size_sums_are_exact_for_every_set_of_contributors_and_decryptors():
    vectors = np.random.default_rng(1).integers(-127, 128, (5, 4_600_000))
    vectors[:, :DEGREE], vectors[:, -DEGREE:] = -127, 127
    sent, _, shares = encrypt_all(vectors, threshold=4)
    wires = [ciphertext.to_bytes() for ciphertext in sent]
    assert {len(wire) for wire in wires} == {6_604_800}  # 1.44 bytes a value
    received = [Ciphertext.from_bytes(FIVE, wire, 4_600_000) for wire in wires]
    sets = [*combinations(range(5), 4), tuple(range(5))]
    for contributors in sets:
        keys = [summed_key(shares, contributors, decryptors) for decryptors in sets]
        assert all(np.array_equal(key.coefficients, keys[0].coefficients) for key in keys)
        total = reduce(add, (received[i] for i in contributors))
        opened = decrypt(total, CONTEXT, keys[0], contributors=len(contributors), values=4_600_000)
        assert np.array_equal(opened, vectors[list(contributors)].sum(axis=0))


@settings(max_examples=15)
@given(st.integers(2, 100), st.integers(1, 300_000), st.sampled_from([None, -127, 127]), st.data())
def test_any_roster_and_length_sums_exactly(sites, length, constant, data):
    parameters = parameters_for(sites)
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    vector = np.full(length, constant) if constant else random.integers(-127, 128, length)
    ciphertext, key = encrypt(parameters, CONTEXT, vector)
    received = Ciphertext.from_bytes(parameters, ciphertext.to_bytes(), length)
    # Adding one upload to itself is the worst case for the noise and for carries.
    total, total_key = reduce(add, [received] * sites), SecretKey(key.coefficients * sites)
    opened = decrypt(total, CONTEXT, total_key, contributors=sites, values=length)
    assert np.array_equal(opened, vector * sites)


@given(
    st.integers(2, 100).flatmap(lambda n: st.tuples(st.permutations(range(n)), st.integers(2, n)))
)
def test_any_threshold_of_shares_gives_the_key(order_and_threshold):
    order, threshold = order_and_threshold
    key = SecretKey(np.resize(np.arange(-7300, 7301, 2), DEGREE))
    shares = shamir.split(key, sites=len(order), threshold=threshold)
    chosen = {j + 1: shamir.Share.from_bytes(shares[j].to_bytes()) for j in order[:threshold]}
    assert np.array_equal(shamir.combine(chosen).coefficients, key.coefficients)
    chosen.popitem()
    assert np.mean(shamir.combine(chosen).coefficients == key.coefficients) < 0.01


@pytest.mark.parametrize("is_largest", [False, True])
def test_shares_are_the_polynomials_by_horners_rule(monkeypatch, is_largest):
    random = np.random.default_rng(4)
    hiding = random.integers((shamir.FIELD - 1) * is_largest, shamir.FIELD, (99, DEGREE))
    monkeypatch.setattr(shamir, "secret_residues", lambda count, _: hiding.reshape(count))
    key = SecretKey(random.integers(-73, 74, DEGREE))
    shares = shamir.split(key, sites=100, threshold=100)
    for point in (1, 37, 100):
        expected = 0
        for coefficient in (*hiding[::-1], key.coefficients):
            expected = (expected * point + coefficient) % shamir.FIELD
        assert np.array_equal(shares[point - 1].residues, expected)


def test_stock_seal_decrypts_to_the_same_bits(small):
    total, _, keys, _ = small
    key = SecretKey(sum(key.coefficients for key in keys))
    ours = remove_pad(total, CONTEXT, key)
    for limb, prime in enumerate(FIVE.primes):
        ring = ring_for(prime)
        public = sampling.public_residues(CONTEXT, limb, DEGREE, prime)
        ciphertext = ring.load_ciphertext(np.stack([total.limbs[limb, 0], -public % prime]))
        ring.evaluator.transform_to_ntt_inplace(ciphertext)
        secret = ring.load_plain(sealapi.SecretKey(), ring.transform(key.coefficients))
        plain = sealapi.Plaintext()
        sealapi.Decryptor(ring.context, secret).decrypt(ciphertext, plain)
        assert [plain[i] for i in range(DEGREE)] == ring.transform(ours[limb, 0]).tolist()


@pytest.mark.parametrize("prime", FIVE.primes)
def test_ring_product_equals_big_integer_negacyclic_multiplication(prime):
    random = np.random.default_rng(2)
    rows, factor = random.integers(0, prime, (17, DEGREE)), random.integers(-73, 74, DEGREE)

    def as_integer(polynomial):  # Kronecker substitution, 16 bytes a coefficient
        return int.from_bytes(b"".join(int(c).to_bytes(16, "little") for c in polynomial), "little")

    product = (as_integer(rows[16]) * as_integer(factor % prime)).to_bytes(32 * DEGREE, "little")
    full = [int.from_bytes(product[i : i + 16], "little") for i in range(0, len(product), 16)]
    expected = [(full[i] - full[i + DEGREE]) % prime for i in range(DEGREE)]
    assert ring_for(prime).multiply(rows, factor)[16].tolist() == expected


def test_sampler_and_summed_error_have_the_stated_width(small):
    samples = sampling.discrete_gaussian(1_000_000)
    assert (samples.mean(), samples.std()) == pytest.approx((0, 8), abs=0.05)
    total, _, keys, _ = small
    assert keys[0].coefficients.std() == pytest.approx(8, rel=0.05)
    assert not np.array_equal(keys[0].coefficients, keys[1].coefficients)
    guard = remove_pad(total, CONTEXT, SecretKey(sum(key.coefficients for key in keys)))[0]
    assert centred(guard, GUARD_PRIME).std() == pytest.approx(8 * 5**0.5, rel=0.05)


def test_too_few_shares_a_corrupted_share_or_a_single_upload_do_not_open(small):
    total, ciphertexts, _, shares = small
    everyone = range(5)
    summed = {j + 1: reduce(add, (shares[i][j] for i in everyone)) for j in range(4)}
    summed[1] += shamir.Share(np.eye(1, DEGREE, dtype=np.int64)[0])
    for ciphertext, key in [
        (total, summed_key(shares, everyone, range(3))),
        (total, shamir.combine(summed)),
        (ciphertexts[0], summed_key(shares, everyone, range(4))),
    ]:
        with pytest.raises(DecryptionError, match="noise check"):
            decrypt(ciphertext, CONTEXT, key, contributors=5, values=1000)


def test_a_damaged_payload_limb_is_noticed(small):
    _, ciphertexts, _, shares = small
    four, key = reduce(add, ciphertexts[:4]), summed_key(shares, range(4), range(4))
    four.limbs[1] = np.random.default_rng(3).integers(0, FIVE.primes[1], four.limbs[1].shape)
    with pytest.raises(DecryptionError, match="outside the range"):
        decrypt(four, CONTEXT, key, contributors=4, values=1000)


def test_malformed_bytes_are_refused(small):
    wire = small[0].to_bytes()
    for damaged in (wire[:-1], wire + b"\0", b"", b"\xff" * 3 + wire[3:]):
        with pytest.raises(ProtocolError):
            Ciphertext.from_bytes(FIVE, damaged, 1000)
    for damaged in (bytes(2 * DEGREE - 1), b"\xff" * 2 * DEGREE):
        with pytest.raises(ProtocolError):
            shamir.Share.from_bytes(damaged)


def test_a_modulus_over_218_bits_and_values_over_8_bits_are_refused():
    with pytest.raises(ValueError, match="128-bit"):
        Parameters(1271, (*FIVE.payload_primes, 114689), (*FIVE.digits, 1))
    with pytest.raises(ValueError, match="within"):
        encrypt(FIVE, CONTEXT, np.array([128]))
