"""A site's part in the secure sums. Each commitment is on disk before the reply is sent."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from oncofed_client.site.editions import Editions
from oncofed_client.site.folder import SiteFile, SiteFolder
from oncofed_client.site.spending import Spending
from oncofed_client.site.state import OPTIMISER, RESIDUAL, SiteState
from oncofed_client.training.optimisers import sensitivities
from oncofed_common.arrays import Doubles, Floats, Integers
from oncofed_common.codec.quantisation import quantise_scores, relative_weights, take
from oncofed_common.documents import Record
from oncofed_common.errors import ProtocolError
from oncofed_common.hashing import digest
from oncofed_common.keys import load_signing_key, sign
from oncofed_common.messages import (
    Endorse,
    Endorsed,
    Release,
    Released,
    SumTerms,
    Upload,
    Uploaded,
)
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.secure_sum.boxes import BoxKey
from oncofed_common.secure_sum.protocol import SecureSum, is_endorsed_by

_THIS_ROUND = "round/"
_CONTRIBUTED = "contributed/"


class _Count(Record):
    value: int


class _StoredUpload(Record):
    context: bytes
    reply: Uploaded


class _EndorsedSet(Record):
    study: bytes
    set_hash: bytes
    summed_share: bytes


def disown_updates(state: SiteState, versions: Iterable[int]) -> None:
    """For a state that has been put back in time, and may have sent these since."""
    state.forget(_THIS_ROUND)
    for version in versions:
        state.put(f"{_CONTRIBUTED}{version}", _Count(value=-1))


class Sums:
    def __init__(
        self, folder: SiteFolder, editions: Editions, state: SiteState, spending: Spending
    ) -> None:
        self._editions = editions
        self._name = SiteFile.load(folder.site_file).name
        self._state = state
        self._spending = spending
        self._signing_key = load_signing_key(folder.signing_key)
        self._box_key_file = folder.box_key

    def residual(self, model: GlobalModel) -> Floats:
        """Read-only."""
        stored = self._state.view(RESIDUAL)
        return stored[RESIDUAL] if stored else np.zeros_like(model.weights)

    def scores(self, model: GlobalModel, residual: Floats) -> Doubles:
        return model.blocks.scores(residual, sensitivities(self._state.view(OPTIMISER)))

    def has_contributed(self, version: int) -> bool:
        return self._state.get(f"{_CONTRIBUTED}{version}", _Count) is not None

    def upload(self, request: Upload, model: GlobalModel, *, has_trained: bool) -> Uploaded:
        terms, secure_sum = request.terms, self._secure_sum(request.terms)
        record = self._record_name(terms.round, terms.name, "upload")
        if stored := self._state.get(record, _StoredUpload):
            if stored.context != secure_sum.context:
                raise ProtocolError("a second upload to one sum, on other terms")
            return stored.reply
        if (terms.model, terms.mask) != (model.digest(), digest(request.mask)):
            raise ProtocolError("the terms name another model or mask")
        if self._name not in terms.weights:
            raise ProtocolError("the terms give this site no place in the sum")
        # A weight with nothing new behind it would hide nobody, and a vector in two sums could
        # be had by differencing them. So each training counts in one round only.
        contributes, record_of_round = (
            terms.weights[self._name] > 0,
            f"{_CONTRIBUTED}{model.version}",
        )
        this_round = _Count(value=terms.round)
        if contributes and not (
            has_trained and self._state.get(record_of_round, _Count) in (None, this_round)
        ):
            raise ProtocolError("a weight for a site that has no new update")

        values, left = self._take(request, model)
        reply = secure_sum.upload(self._name, self._signing_key, values)
        with self._state.transaction({} if left is None else {RESIDUAL: {RESIDUAL: left}}):
            self._state.put(record, _StoredUpload(context=secure_sum.context, reply=reply))
            self._spending.advance()
            if contributes:
                self._state.put(record_of_round, this_round)
        return reply

    def endorse(self, request: Endorse) -> Endorsed:
        secure_sum = self._secure_sum(request.terms)
        # Keyed on the round and the sum's name, not on the context, which the server can vary.
        record = self._record_name(request.terms.round, request.terms.name, "set")
        set_hash = secure_sum.set_hash(request.dealings)
        if stored := self._state.get(record, _EndorsedSet):
            if stored.set_hash != set_hash:
                raise ProtocolError("a second set of contributors for one sum")
        else:
            share = secure_sum.summed_share(self._name, self._box_key, request.dealings)
            with self._state.transaction():
                endorsed = _EndorsedSet(
                    study=request.terms.study, set_hash=set_hash, summed_share=share.to_bytes()
                )
                self._state.put(record, endorsed)
                self._spending.advance()
        return Endorsed(signature=sign(self._signing_key, set_hash))

    def release(self, request: Release) -> Released:
        own = self._state.get(self._record_name(request.round, request.name, "set"), _EndorsedSet)
        if own is None:
            raise ProtocolError("a key share for a sum that this site has not endorsed")
        study = self._editions.named(own.study)
        agreeing = sum(
            is_endorsed_by(study, site, own.set_hash, signature)
            for site, signature in request.endorsements.items()
        )
        if agreeing < study.threshold:
            raise ProtocolError(f"only {agreeing} sites endorsed the same set as this one")
        return Released(share=own.summed_share)

    def forget_round(self) -> None:
        self._state.forget(_THIS_ROUND)

    def _secure_sum(self, terms: SumTerms) -> SecureSum:
        """A roster that has been replaced may hold a revoked key, so it never comes back."""
        study, latest = self._editions.named(terms.study), self._spending.position.edition
        if study.edition < latest:
            raise ProtocolError(f"roster {study.edition} after roster {latest}")
        if study.edition > latest:
            with self._state.transaction():
                self._spending.advance(edition=study.edition)
        return SecureSum(study, terms)

    def _take(self, request: Upload, model: GlobalModel) -> tuple[Integers, Floats | None]:
        """The integers to upload, and the residual without them. Scores leave it alone."""
        terms, blocks = request.terms, model.blocks
        relative_weight = relative_weights(terms.weights)[self._name]
        if terms.name == "scores":
            if len(terms.steps) != 1 or not set(terms.weights.values()) <= {0, 1}:
                raise ProtocolError("scores take one step and no weighting")
            scores = self.scores(model, self.residual(model))
            return quantise_scores(scores * relative_weight, terms.steps[0]), None
        residual = self.residual(model).copy()
        return take(blocks, request.mask, terms.steps, residual, relative_weight), residual

    def _record_name(self, round_number: int, sum_name: str, step: str) -> str:
        """Rounds only increase, so an earlier round's records can go when a later one starts."""
        latest = self._spending.position.round
        if round_number < latest:
            raise ProtocolError(f"round {round_number} after round {latest}")
        if round_number > latest:
            with self._state.transaction():
                self.forget_round()
                self._spending.advance(round=round_number)
        return f"{_THIS_ROUND}{sum_name}/{step}"

    @cached_property
    def _box_key(self) -> BoxKey:
        return BoxKey(self._box_key_file.read_bytes())
