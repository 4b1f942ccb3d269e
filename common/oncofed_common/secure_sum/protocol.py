"""One sum's steps as functions of values: upload, endorse, release, open."""

from collections.abc import Collection, Mapping
from functools import reduce
from operator import add

import numpy as np

from oncofed_common.arrays import Integers
from oncofed_common.errors import ProtocolError
from oncofed_common.hashing import digest
from oncofed_common.keys import SigningKey, is_signed_by, sign
from oncofed_common.messages import PROTOCOL_VERSION, Box, Dealing, SumTerms, Uploaded
from oncofed_common.secure_sum import boxes, shamir
from oncofed_common.secure_sum.cipher import Ciphertext, DecryptionError, decrypt, encrypt
from oncofed_common.secure_sum.parameters import parameters_for
from oncofed_common.study import Study

# With lighter company the sum would be the heaviest site's update, barely disguised.
MAX_WEIGHT_OVER_OTHERS = 10


class BadBoxError(ProtocolError):
    def __init__(self, dealer: str) -> None:
        super().__init__(f"the box from {dealer} is not signed by it or does not open")
        self.dealer = dealer


def hides_the_heaviest(weights: Collection[float]) -> bool:
    *others, largest = sorted(weights)
    return largest <= MAX_WEIGHT_OVER_OTHERS * sum(others)


def is_endorsed_by(study: Study, site: str, set_hash: bytes, signature: bytes) -> bool:
    member = study.members.get(site)
    return member is not None and is_signed_by(member.signing_key, set_hash, signature)


class SecureSum:
    """Every party builds this from the study that it approved and the terms announced."""

    def __init__(self, study: Study, terms: SumTerms) -> None:
        if terms.study != study.digest:
            raise ProtocolError("the terms are for another roster")
        if not terms.weights.keys() <= study.members.keys():
            raise ProtocolError("the weights name a site outside the roster")
        self.study = study
        self.terms = terms
        self.parameters = parameters_for(len(study.roster))
        self.context = digest(
            "context",
            PROTOCOL_VERSION,
            study.digest,  # covers the roster
            study.threshold,
            np.array(self.parameters.primes + self.parameters.digits, "<i8").tobytes(),
            terms.round,
            terms.name,
            terms.model,
            terms.mask,
            np.array(terms.steps, "<f8").tobytes(),
            *(f"{site}={weight.hex()}" for site, weight in sorted(terms.weights.items())),
        )

    def upload(self, site: str, signing_key: SigningKey, values: Integers) -> Uploaded:
        ciphertext, key = encrypt(self.parameters, self.context, values)
        wire = ciphertext.to_bytes()
        upload_hash = digest(wire)
        shares = shamir.split(key, sites=len(self.study.roster), threshold=self.study.threshold)
        dealt = {}
        for member, share in zip(self.study.roster, shares, strict=True):
            info = self._box_info(site, member.name, upload_hash)
            sealed = boxes.seal(share.to_bytes(), member.box_key, info)
            signature = sign(signing_key, digest("box", info, sealed))
            dealt[member.name] = Box(sealed=sealed, signature=signature)
        return Uploaded(ciphertext=wire, boxes=dealt)

    def check_signature(self, dealer: str, recipient: str, dealing: Dealing) -> None:
        info = self._box_info(dealer, recipient, dealing.upload_hash)
        statement = digest("box", info, dealing.box.sealed)
        if not is_signed_by(
            self.study.members[dealer].signing_key, statement, dealing.box.signature
        ):
            raise BadBoxError(dealer)

    def set_hash(self, dealings: Mapping[str, Dealing]) -> bytes:
        """What sites sign to endorse a set of contributors, if it is a set that they may open."""
        if len(dealings) < self.study.threshold or not dealings.keys() <= self.terms.weights.keys():
            raise ProtocolError(f"a sum needs at least {self.study.threshold} announced sites")
        if not hides_the_heaviest([self.terms.weights[dealer] for dealer in dealings]):
            raise ProtocolError("the other weights total less than a tenth of the largest")
        entries = (digest(dealer, dealings[dealer].upload_hash) for dealer in sorted(dealings))
        return digest("set", self.context, *entries)

    def summed_share(
        self, site: str, box_key: boxes.BoxKey, dealings: Mapping[str, Dealing]
    ) -> shamir.Share:
        shares = []
        for dealer, dealing in dealings.items():
            self.check_signature(dealer, site, dealing)
            info = self._box_info(dealer, site, dealing.upload_hash)
            try:
                shares.append(shamir.Share.from_bytes(box_key.open(dealing.box.sealed, info)))
            except ProtocolError:
                raise BadBoxError(dealer) from None
        return reduce(add, shares)

    def open(
        self, total: Ciphertext, shares: Mapping[str, shamir.Share], contributors: int, values: int
    ) -> Integers:
        """Decrypt with t shares; if one of them is wrong, with each left out in turn."""
        by_point = [
            (point, shares[name])
            for point, name in enumerate(self.study.members, start=1)
            if name in shares
        ][: self.study.threshold + 1]
        attempts = [by_point]
        if len(by_point) > self.study.threshold:
            attempts = [by_point[:out] + by_point[out + 1 :] for out in range(len(by_point))]
        for attempt in attempts:
            key = shamir.combine(dict(attempt))
            try:
                return decrypt(total, self.context, key, contributors=contributors, values=values)
            except DecryptionError:
                continue
        raise DecryptionError("no choice of key shares opens the sum")

    def _box_info(self, dealer: str, recipient: str, upload_hash: bytes) -> bytes:
        return digest("info", self.context, dealer, recipient, upload_hash)
