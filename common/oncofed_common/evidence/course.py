"""How a study went, version by version."""

from pydantic import Field

from oncofed_common.documents import Record
from oncofed_common.metrics import Estimate


class Version(Record):
    weights: dict[str, float]
    epsilon: float | None
    bytes_up: int  # of the busiest site
    bytes_down: int
    seconds: dict[str, float]  # by phase


class Course(Record):
    versions: tuple[Version, ...]
    epsilon_cap: float | None
    noised_validation_auc: dict[int, Estimate | None]  # by version
    exact_validation_auc: dict[int, float | None] = Field(
        default={}
    )  # which only a simulation knows

    @property
    def seconds(self) -> dict[str, float]:
        phases = dict.fromkeys(phase for version in self.versions for phase in version.seconds)
        return {phase: sum(v.seconds.get(phase, 0) for v in self.versions) for phase in phases}
