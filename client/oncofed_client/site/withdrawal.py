"""A patient leaves a study, and is read no more.

The model, the unsent residual and the optimiser's state keep what earlier trainings took from
them. Those trainings stay charged.
"""

import shutil
from contextlib import closing
from pathlib import Path

from oncofed_client.cohort import Cohort, collect_slide_keys
from oncofed_client.manifest import patient_key
from oncofed_client.preparation.cache import VolumeCache, file_key
from oncofed_client.privacy.splits import pseudonym
from oncofed_client.site.approval import APPROVAL, open_approval
from oncofed_client.site.entries import Decided
from oncofed_client.site.folder import SiteFolder, open_ledger
from oncofed_client.site.spending import Spending
from oncofed_client.tile_store import TileStore
from oncofed_common.errors import InputError
from oncofed_common.storage import exclusive_use


def withdraw_patient(root: Path, patient_id: str) -> int:
    """Returns how many cases they had. The site must be stopped: a training under way would
    use the patient, and be charged after they had left."""
    folder, ledger = SiteFolder.at(root), open_ledger(root)
    with closing(ledger.connection), exclusive_use(root):
        study, state, approval = open_approval(root, ledger)
        if folder.prepared.exists():  # it also has the cases that quality control held back
            shutil.rmtree(folder.prepared)
        name, patients = (
            pseudonym(ledger.key, patient_key(patient_id.strip())),
            approval.cohort.patients,
        )
        leaving = {file_key(i.key) for p in patients if p.pseudonym == name for i in p.images}
        if not leaving:
            raise InputError(
                f"The cohort has no patient '{patient_id}'. Either none of their cases was used, "
                "and nothing of theirs is left here, or the id differs from the manifest's."
            )
        cohort = Cohort(patients=tuple(p for p in patients if p.pseudonym != name))
        withdrawn = approval.withdrawn | {
            p.pseudonym: p.split for p in patients if p.pseudonym == name
        }
        # Files first, so that an interrupted withdrawal can be repeated.
        for key in leaving - {file_key(image.key) for p in cohort.patients for image in p.images}:
            VolumeCache(folder.cache).remove(key)
        for key in collect_slide_keys(patients) - collect_slide_keys(cohort.patients):
            TileStore(folder.cache).remove_slide(key)
        with state.transaction():
            if Spending(study, ledger, state).is_known_in_full:  # else their reservation stays
                ledger.remove(study.id, [name])
            state.put(
                APPROVAL, approval.model_copy(update={"cohort": cohort, "withdrawn": withdrawn})
            )
        folder.audit_log().append(Decided(text=f"Excluded the patient with pseudonym {name}"))
    return len(leaving)
