"""The course of an audit, and its page."""

from pathlib import Path

from oncofed.audit.canaries import Canaries, bound_epsilon
from oncofed.audit.inversion import Inversion, invert_gradients
from oncofed.audit.membership import Membership, infer_membership
from oncofed.audit.target import Target
from oncofed.outputs import require_writable
from oncofed.terminal import plain_console, progress_bar
from oncofed_common.documents import Document
from oncofed_common.errors import InputError, StudyError
from oncofed_common.evidence.estimates import MIN_PATIENTS
from oncofed_common.pages import render_page
from oncofed_common.storage import write_atomically


class Audit(Document):
    study: str
    synthetic: bool
    may_leave_hospital: bool
    privacy_unit: str
    epsilon: float | None
    membership: Membership
    inversion: Inversion
    canaries: Canaries
    control_succeeds: dict[str, bool]


def audit_run(run: Path, *, references: int, victims: int, canaries: int) -> None:
    console, target = plain_console(), Target(run)
    require_writable(run)
    if min(len(target.patients("train")), len(target.patients("test"))) < MIN_PATIENTS:
        raise InputError(
            f"An audit needs {MIN_PATIENTS} training and test patients. Simulate more."
        )
    with progress_bar(console, "Membership inference") as advance:
        membership = infer_membership(target, references, lambda: advance(1, 2 * references))
    with progress_bar(console, "Gradient inversion") as advance:
        inversion = invert_gradients(target, victims, lambda: advance(1, 2 * victims))
    with progress_bar(console, "Canaries") as advance:
        bound = bound_epsilon(target, canaries, lambda: advance(1, 2))
    parts = {"membership": membership, "inversion": inversion, "canaries": bound}
    audit = Audit(
        study=target.study.id,
        synthetic=target.study.synthetic,
        may_leave_hospital=target.summary.may_leave_hospital,
        privacy_unit=target.summary.privacy_unit,
        epsilon=bound.claimed_epsilon,
        membership=membership,
        inversion=inversion,
        canaries=bound,
        control_succeeds={name: part.control_succeeds for name, part in parts.items()},  # type: ignore[attr-defined]
    )
    audit.save(run / "audit.json", secret=True)
    page = render_page(__package__, "audit.html", audit=audit)
    write_atomically(run / "audit.html", page, secret=True)
    console.print(_summary(audit))
    console.print(f"Wrote {run / 'audit.html'} and audit.json. They show images of patients.")
    if bound.breaks_the_claim:
        raise StudyError(f"The canaries show ε ≥ {bound.lower_bound:.2f}, above the claim.")


def _summary(audit: Audit) -> str:
    membership, victims, canaries = audit.membership, audit.inversion.victims, audit.canaries
    lines = [f"Membership inference, accuracy on {membership.patients_a_side} a side:"]
    for name, attack in membership.run.items():
        lines += [f"  {name}: {attack.accuracy}; control {membership.control[name].accuracy}"]
    lines += [
        f"Gradient inversion recognises {sum(v.run.rank == 1 for v in victims)} of {len(victims)} "
        f"images; control {sum(v.control.rank == 1 for v in victims)}",
        f"Canaries show ε ≥ {canaries.lower_bound:.2f}, where the claim is "
        f"{audit.epsilon or 'none'}; control {canaries.control_lower_bound:.2f}",
    ]
    failed = [name for name, succeeds in audit.control_succeeds.items() if not succeeds]
    return "\n".join(
        lines + [f"The {n} control failed, so that part proves nothing." for n in failed]
    )
