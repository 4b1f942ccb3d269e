"""A study's charges and its place in the rounds, and how an old copy of either gives itself away.

The ledger and the site's state each record both, in one transaction, so either shows when the other
has been put back in time. In case both are, the server is given a signed count of the releases,
which it shows with every request.
"""

from oncofed_client.privacy.accounting import Mechanism
from oncofed_client.privacy.budget import Plan
from oncofed_client.privacy.ledger import Ledger
from oncofed_client.site.state import SiteState
from oncofed_common.documents import Record
from oncofed_common.envelope import pack, unpack
from oncofed_common.errors import InputError, ProtocolError
from oncofed_common.hashing import digest
from oncofed_common.keys import SigningKey, is_signed_by, public_key_text, sign
from oncofed_common.messages import Receipt
from oncofed_common.settings import GROUPS, Group
from oncofed_common.storage import transaction
from oncofed_common.study import Study

TRAINING = "training-"
_CHARGE = "charge/"
_POSITION = "position"
_RESERVED = "plan reserved"
_PUT_BACK = "put back in time"
_PUT_BACK_ERROR = (
    "The server holds a later message from this site than the site's folder and ledger know of, "
    "so both are old copies. Put the newest back, or leave the study with: oncofed site close"
)


class Position(Record):
    """None of these ever falls."""

    round: int = 0
    edition: int = 0
    steps: int = 0


class _Charge(Record):
    group: Group
    release: str
    mechanism: tuple[float, float, int]


class Spending:
    """Methods that write expect the caller's transaction, unless they raise."""

    def __init__(self, study: Study, ledger: Ledger, state: SiteState) -> None:
        self._study = study
        self._ledger = ledger
        self._state = state

    @property
    def has_reserved(self) -> bool:
        return self._state.has(_RESERVED)

    @property
    def is_known_in_full(self) -> bool:
        return not self._state.has(_PUT_BACK)

    def trained_versions(self) -> set[int]:
        releases = self._ledger.releases(self._study.id, "train")
        return {int(name.removeprefix(TRAINING)) for name in releases if name.startswith(TRAINING)}

    def reserve(self, plan: Plan) -> set[str]:
        self._state.mark(_RESERVED)
        return self._ledger.reserve(self._study.id, plan)

    def charge(self, group: Group, release: str, mechanism: Mechanism) -> None:
        self._ledger.charge(self._study.id, group, release, mechanism)
        self._record(group, release, mechanism)

    @property
    def position(self) -> Position:
        return self._state.get(_POSITION, Position) or Position()

    def advance(self, **changes: int) -> None:
        """For every step of a sum that binds the site."""
        self._move_to(
            self.position.model_copy(update={"steps": self.position.steps + 1, **changes})
        )

    def require_agreement(self) -> None:
        with transaction(self._ledger.connection):  # a running site writes to both
            ledger_is_old, state_is_old = self.ledger_is_old(), self.state_is_old()
        if ledger_is_old:
            raise InputError(
                "The ledger is older than this site's last signed message. Bring it up to date "
                "with: oncofed site restore"
            )
        if state_is_old:
            raise InputError(
                "The site's folder is an old copy: the ledger knows of later messages. Put the "
                "newest back, or go on from this one with: oncofed site restore"
            )

    def ledger_is_old(self) -> bool:
        is_behind = self._ledger_position().steps < self.position.steps
        return is_behind or bool(self._lacking()) or not self._ledger.knows(self._study.id)

    def state_is_old(self) -> bool:
        is_behind = self.position.steps < self._ledger_position().steps
        return is_behind or bool(self._unrecorded())

    def bring_ledger_up(self) -> int:
        """Returns how many charges it lacked."""
        for charge in (lacking := self._lacking()):
            self.charge(charge.group, charge.release, Mechanism(*charge.mechanism))
        if lacking:
            self._state.forget(_RESERVED)  # the ledger may predate that too
        if self._ledger_position().steps < self.position.steps:
            self._move_to(self.position)
        return len(lacking)

    def bring_state_up(self) -> None:
        """What it did in the ledger's last round is unknown, so it takes no part in that one."""
        for group, release in self._unrecorded():
            mechanism = self._ledger.mechanism(self._study.id, group, release)
            self._record(group, release, mechanism)
        known = self._ledger_position()
        self._move_to(known.model_copy(update={"round": known.round + 1, "steps": known.steps + 1}))

    def receipt(self, key: SigningKey) -> Receipt:
        releases = len(self._releases())
        return Receipt(releases=releases, signature=sign(key, self._statement(releases)).hex())

    def require_not_behind(self, receipt: Receipt | None, key: SigningKey) -> None:
        if receipt and receipt.releases > len(self._releases()):
            statement, own = self._statement(receipt.releases), public_key_text(key.public_key())
            if not is_signed_by(own, statement, bytes.fromhex(receipt.signature)):
                raise ProtocolError("a receipt that this site did not sign")
            self._state.mark(_PUT_BACK)
        if not self.is_known_in_full:
            raise InputError(_PUT_BACK_ERROR)

    def _statement(self, releases: int) -> bytes:
        return digest("receipt", self._study.charter, releases)

    def _releases(self) -> set[tuple[Group, str]]:
        return {(g, name) for g in GROUPS for name in self._ledger.releases(self._study.id, g)}

    def _record(self, group: Group, release: str, mechanism: Mechanism) -> None:
        charge = _Charge(group=group, release=release, mechanism=mechanism)
        self._state.put(f"{_CHARGE}{group}/{release}", charge)

    def _move_to(self, position: Position) -> None:
        self._state.put(_POSITION, position)
        self._ledger.set_position(self._study.id, pack(position))

    def _ledger_position(self) -> Position:
        packed = self._ledger.position(self._study.id)
        return unpack(Position, packed) if packed else Position()

    def _lacking(self) -> list[_Charge]:
        charges, known = self._state.all(_CHARGE, _Charge), self._releases()
        return [charge for charge in charges if (charge.group, charge.release) not in known]

    def _unrecorded(self) -> set[tuple[Group, str]]:
        return self._releases() - {(c.group, c.release) for c in self._state.all(_CHARGE, _Charge)}
