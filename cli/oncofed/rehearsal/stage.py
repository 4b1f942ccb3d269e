"""The rehearsed study, and the folder inside a party's own in which it runs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oncofed_common.hashing import digest
from oncofed_common.storage import exclusive_use
from oncofed_common.study import Study

ROUNDS = 2


def rehearsal_of(study: Study) -> Study:
    return study.changed(
        id=digest("rehearsal", study.charter).hex()[:32],
        synthetic=True,
        settings=study.settings.model_copy(update={"rounds": ROUNDS}),
    )


@contextmanager
def staged(root: Path, stage: Path, borrowed: list[Path]) -> Iterator[None]:
    """Links, so that no key is ever in two places."""
    with exclusive_use(root):
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir(mode=0o700)
        for file in borrowed:
            (stage / file.name).symlink_to(Path("..", file.name))
        yield
