"""The server's part in one secure sum: collect and add the uploads, then have the sum opened."""

from collections.abc import Collection

from oncofed_common import messages as m
from oncofed_common.arrays import Integers
from oncofed_common.errors import ProtocolError
from oncofed_common.hashing import digest
from oncofed_common.secure_sum.cipher import Ciphertext, DecryptionError
from oncofed_common.secure_sum.parameters import DEGREE, MAX_MODULUS_BITS
from oncofed_common.secure_sum.protocol import SecureSum, is_endorsed_by
from oncofed_common.secure_sum.shamir import Share
from oncofed_server.checkpoint import AnnouncedSum, SealedSum
from oncofed_server.fleet import Question
from oncofed_server.session import RoundAbortedError, Session


def collect_uploads(session: Session, announced: AnnouncedSum) -> SealedSum:
    terms, mask, values = announced.terms, announced.mask, announced.values
    study, secure_sum = session.study, SecureSum(session.study, terms)
    dealings: dict[str, dict[str, m.Dealing]] = {site: {} for site in study.members}
    total: Ciphertext | None = None

    def check_and_add(dealer: str, upload: m.Uploaded) -> None:
        nonlocal total
        ciphertext = Ciphertext.from_bytes(secure_sum.parameters, upload.ciphertext, values)
        if upload.boxes.keys() != study.members.keys():
            raise ProtocolError("the upload does not have one box for each site")
        upload_hash = digest(upload.ciphertext)
        dealt = {
            to: m.Dealing(upload_hash=upload_hash, box=box) for to, box in upload.boxes.items()
        }
        for recipient, dealing in dealt.items():
            secure_sum.check_signature(dealer, recipient, dealing)
        for recipient, dealing in dealt.items():
            dealings[recipient][dealer] = dealing
        total = ciphertext if total is None else total + ciphertext

    uploads = session.ask(
        Question(
            f"upload {terms.name}",
            terms.weights,
            lambda site: m.Upload(terms=terms, mask=mask),
            m.Uploaded,
            check_and_add,
            payload_bytes=secure_sum.parameters.blocks_for(values) * DEGREE * MAX_MODULUS_BITS // 8,
        )
    ).replies
    if total is None or len(uploads) < study.threshold:
        raise RoundAbortedError(f"only {len(uploads)} sites uploaded")
    return SealedSum(
        terms=terms,
        mask=mask,
        values=values,
        contributors=tuple(sorted(uploads)),
        total=total.to_bytes(),
        dealings=dealings,
    )


def decrypt_together(session: Session, sealed: SealedSum) -> Integers:
    try:
        return _open(session, sealed, awaited=sealed.contributors)
    except RoundAbortedError:
        # The uploads are spent, so it is worth waiting for the sites that did not contribute.
        if not session.fleet.present().keys() - sealed.contributors:
            raise
        return _open(session, sealed, awaited=session.study.members)


def _open(session: Session, sealed: SealedSum, awaited: Collection[str]) -> Integers:
    study, terms, contributors = session.study, sealed.terms, sealed.contributors
    secure_sum = SecureSum(study, terms)
    try:
        set_hash = secure_sum.set_hash(sealed.dealings[contributors[0]])
    except ProtocolError as error:
        raise RoundAbortedError(str(error), sorted(terms.weights.keys() - contributors)) from None

    def check_endorsement(site: str, reply: m.Endorsed) -> None:
        if not is_endorsed_by(study, site, set_hash, reply.signature):
            raise ProtocolError("it endorses another set")

    endorsed = session.ask(
        Question(
            f"endorse {terms.name}",
            study.members,
            lambda site: m.Endorse(terms=terms, dealings=sealed.dealings[site]),
            m.Endorsed,
            check_endorsement,
            awaited=awaited,
        )
    )
    accused = [site for site, _ in endorsed.accused.most_common() if site in contributors]
    if len(endorsed.replies) < study.threshold:
        raise RoundAbortedError(f"only {len(endorsed.replies)} sites endorsed the set", accused)

    signatures = {site: reply.signature for site, reply in endorsed.replies.items()}
    release = m.Release(round=terms.round, name=terms.name, endorsements=signatures)
    shares: dict[str, Share] = {}
    session.ask(
        Question(
            f"decrypt {terms.name}",
            signatures,
            lambda site: release,
            m.Released,
            lambda site, reply: shares.update({site: Share.from_bytes(reply.share)}),
        )
    )
    if len(shares) < study.threshold:
        raise RoundAbortedError(f"only {len(shares)} sites released a key share", accused)
    total = Ciphertext.from_bytes(secure_sum.parameters, sealed.total, sealed.values)
    try:
        return secure_sum.open(total, shares, len(contributors), sealed.values)
    except DecryptionError as error:
        # No single upload is ever opened to assign blame, so every contributor is a suspect.
        raise RoundAbortedError(
            str(error), list(dict.fromkeys([*accused, *contributors]))
        ) from None
