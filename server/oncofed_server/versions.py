"""Any stored version of the global model, as a model folder."""

from contextlib import closing
from pathlib import Path

from oncofed_common.errors import InputError
from oncofed_common.models.folder import save_model
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.storage import require_unused
from oncofed_common.study import Study
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.folder import ServerFolder


def write_version(root: Path, version: int, out: Path) -> None:
    folder = ServerFolder.checked(root)
    study = Study.load(folder.study_file)
    require_unused(out)
    with closing(Checkpoint(folder.checkpoint)) as checkpoint:
        if not 0 <= version <= checkpoint.latest_version:
            raise InputError(
                f"There is no version {version}. Choose from 0 to {checkpoint.latest_version}."
            )
        model = GlobalModel(study, folder.initial_model)
        checkpoint.move(model, version)
    progress = checkpoint.progress
    if version == progress.final_version:
        save_model(out, study, model, progress.calibration, progress.slide_calibration)
    else:
        save_model(out, study, model, None)
