"""The ring, its primes and the packing of 8-bit values, all derived from the number of sites."""

from dataclasses import dataclass
from functools import cache

from tenseal import sealapi

DEGREE = 8192
GUARD_PRIME = 65_537
MAX_MODULUS_BITS = 218  # the HE standard's classical 128-bit limit at this degree
MAX_PRIME_BITS = 60  # SEAL's limit
MAX_VALUE = 127


@dataclass(frozen=True)
class Parameters:
    radix: int
    payload_primes: tuple[int, ...]
    digits: tuple[int, ...]  # how many values each payload prime carries per coefficient

    def __post_init__(self) -> None:
        # The ring code uses one SEAL context per prime, where SEAL's own check means nothing.
        if not seal_context(self.primes, sealapi.SEC_LEVEL_TYPE.TC128).parameters_set():
            raise ValueError(f"The primes {self.primes} do not give 128-bit security")

    @property
    def primes(self) -> tuple[int, ...]:
        return (GUARD_PRIME, *self.payload_primes)

    @property
    def values_per_block(self) -> int:
        return DEGREE * sum(self.digits)

    def blocks_for(self, values: int) -> int:
        return -(-values // self.values_per_block)


@cache
def parameters_for(sites: int) -> Parameters:
    """Greedily add the prime that carries the most digits, until the modulus is full."""
    radix = 2 * MAX_VALUE * sites + 1
    primes: list[int] = []
    digits: list[int] = []
    while True:
        used = [GUARD_PRIME, *primes]
        room = min(MAX_PRIME_BITS, MAX_MODULUS_BITS - sum(prime.bit_length() for prime in used))
        for count in range(room // (radix.bit_length() - 1), 0, -1):
            if radix**count < 2**room and (prime := _next_prime(radix**count, used)) < 2**room:
                primes.append(prime)
                digits.append(count)
                break
        else:
            return Parameters(radix, tuple(primes), tuple(digits))


def _next_prime(at_least: int, used: list[int]) -> int:
    """The smallest unused prime that is 1 modulo 2N, as the negacyclic transform needs."""
    candidate = at_least + (1 - at_least) % (2 * DEGREE)
    while candidate in used or not sealapi.Modulus(candidate).is_prime():
        candidate += 2 * DEGREE
    return candidate


def seal_context(primes: tuple[int, ...], security: sealapi.SEC_LEVEL_TYPE) -> sealapi.SEALContext:
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus([sealapi.Modulus(prime) for prime in primes])
    return sealapi.SEALContext(parameters, False, security)
