"""How a study stands, from its folder alone. Every figure about patients in it is noised."""

from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from oncofed_common.errors import InputError
from oncofed_common.evidence.course import Course, Version
from oncofed_common.metrics import Estimate, noised_total
from oncofed_common.study import Member, Study
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.events import Committed, Notice
from oncofed_server.expiry import expiry_notices, site_expiries
from oncofed_server.folder import ServerFolder
from oncofed_server.outcome import Outcome
from oncofed_server.presence import yet_to_approve
from oncofed_server.progress import Progress
from oncofed_server.rosters import Rosters
from oncofed_server.upkeep import UPKEEP_SECONDS, Live
from oncofed_server.validation import pooled_auc

_NOTICES_SHOWN = 10
_STALE_AFTER = timedelta(seconds=8 * UPKEEP_SECONDS)


@dataclass(frozen=True)
class SiteStatus:
    name: str
    state: str
    is_connected: bool
    weight: float | None  # in the latest version; None if it did not contribute
    epsilon: float | None
    noised_training_patients: int | None
    bytes_up: int
    bytes_down: int
    certificate_expiry: datetime | None


@dataclass(frozen=True)
class Status:
    study: Study  # the edition in force
    time: datetime
    is_running: bool
    activity: str
    warnings: list[str]
    sites: list[SiteStatus]
    commits: list[Committed]
    validations: dict[int, Estimate | None]  # the pooled AUC, by version
    notices: list[Notice]  # the latest first
    outcome: Outcome | None

    @property
    def course(self) -> Course:
        settings, fields = self.study.settings, set(Version.model_fields)
        return Course(
            versions=tuple(Version(**c.model_dump(include=fields)) for c in self.commits),
            epsilon_cap=settings.epsilon if settings.privacy else None,
            noised_validation_auc=self.validations,
        )

    @classmethod
    def of(cls, root: Path) -> Self:
        folder = ServerFolder.checked(root)
        rosters, live = Rosters(folder), _live(folder)
        with closing(Checkpoint(folder.checkpoint)) as checkpoint:
            progress, commits = checkpoint.progress, checkpoint.commits()
        study, latest = rosters.edition(progress.edition), rosters.latest()
        outcome = Outcome.load(folder.outcome) if folder.outcome.exists() else None
        sightings = live.sightings if live else {}
        expiries = site_expiries(rosters, sightings)
        sites = [
            SiteStatus(
                name=name,
                state=_state(member, study, rosters, progress, live),
                is_connected=live is not None and name in live.present,
                weight=commits[-1].weights.get(name) if commits else None,
                epsilon=progress.epsilon.get(name),
                noised_training_patients=(
                    round(noised_total(progress.counts[name]["train"]))
                    if name in progress.counts
                    else None
                ),
                bytes_up=progress.bytes_up.get(name, 0),
                bytes_down=progress.bytes_down.get(name, 0),
                certificate_expiry=expiries.get(name),
            )
            for name, member in (study.members | latest.members).items()
        ]
        validations = {v: pooled_auc(by_site) for v, by_site in progress.validations.items()}
        warnings = [] if outcome else expiry_notices(folder, rosters, sightings)
        if outcome:
            validations[outcome.model_version] = outcome.noised_validation_auc
            if late := ", ".join(sorted(latest.members.keys() - study.members.keys())):
                warnings.append(f"The study ended before {late} could join. They should close.")
        elif latest.edition > study.edition:
            warnings.append(_pending_roster(latest, yet_to_approve(latest, sightings)))
        return cls(
            study=study,
            time=datetime.now(UTC),
            is_running=live is not None,
            activity=_activity(study, live, outcome),
            warnings=warnings,
            sites=sites,
            commits=commits,
            validations=dict(sorted(validations.items())),
            notices=_latest_notices(folder),
            outcome=outcome,
        )


def _live(folder: ServerFolder) -> Live | None:
    with suppress(InputError):  # a server that stops removes the file
        if datetime.now(UTC) - (live := Live.load(folder.live)).time < _STALE_AFTER:
            return live
    return None


def _activity(study: Study, live: Live | None, outcome: Outcome | None) -> str:
    if outcome:
        lacking = ", ".join(outcome.sites_without_final_model)
        return f"Finished: {outcome.ending}." + f" Not known to hold the model: {lacking}." * bool(
            lacking
        )
    if not study.roster:
        return "No site is enrolled yet."
    if live is None:
        return "The server is not running."
    if len(live.present) < study.threshold:
        absent = ", ".join(sorted(study.members.keys() - live.present))
        return (
            f"Waiting: {len(live.present)} of the {study.threshold} sites that a round needs are "
            f"here. Missing: {absent}."
        )
    return f"Running: '{live.step}', waiting for {', '.join(live.missing) or 'nobody'}."


def _state(
    site: Member, study: Study, rosters: Rosters, progress: Progress, live: Live | None
) -> str:
    if rosters.is_revoked(site):
        return "revoked"
    if site.name not in study.members:
        return "joining"
    if site.name in progress.delivered:
        return "finished"
    if live is None:
        return "unknown"
    if site.name in live.present:
        return f"at '{live.step}'" if site.name in live.missing else "connected"
    if (seen := live.sightings.get(site.name)) is None:
        return "not connected"
    if not rosters.knows(seen.approved):
        return "has approved a roster that this server lacks"
    if study.digest.hex() not in seen.approved:
        return "has not approved this roster"
    return f"away since {seen.time:%d %b %H:%M} UTC"


def _pending_roster(latest: Study, unapproved: set[str]) -> str:
    missing = ", ".join(sorted(unapproved)) or "the next round"
    return f"Roster {latest.edition} is not in force yet. It waits for {missing}."


def _latest_notices(folder: ServerFolder) -> list[Notice]:
    with folder.audit.open("rb") as file:
        notices = (line for line in file if line.startswith(b'{"event":"notice"'))
        lines = deque((line for line in notices if line.endswith(b"\n")), _NOTICES_SHOWN)
    return [Notice.model_validate_json(line) for line in reversed(lines)]
