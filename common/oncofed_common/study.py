"""The study file: the settings, keys and roster that every site's admin approves by hash.

A change of roster makes a new edition of the file. All the rest, its charter, never changes.
"""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from oncofed_common.documents import Document, Record
from oncofed_common.hashing import digest
from oncofed_common.keys import public_signing_key
from oncofed_common.secure_sum.boxes import public_box_key
from oncofed_common.settings import Settings
from oncofed_common.tasks import TASKS

MAX_SITES = 100
IDENTITY = ("name", "signing_key", "box_key")
SiteName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,47}$")]


class Member(Record):
    """A site's public identity. Keys are in base64."""

    name: SiteName
    signing_key: str
    box_key: str
    evaluates_only: bool = False  # it tests the model on all its patients, and trains on none

    @model_validator(mode="after")
    def _keys_parse(self) -> Self:
        public_signing_key(self.signing_key)
        public_box_key(self.box_key)
        return self


class Study(Document):
    format_version = 2
    is_hashed = True

    id: str = Field(pattern=r"^[0-9a-f]{32}$")
    task: str
    positive_label: str = Field(pattern=r"\S", max_length=300)  # what label 1 means
    synthetic: bool
    host: str = Field(pattern=r"^[A-Za-z0-9.-]+$")
    port: int = Field(ge=1, le=65_535)
    server_key: str
    authority: str  # the authority's certificate, in PEM
    initial_model: str = Field(pattern=r"^[0-9a-f]{64}$")
    settings: Settings
    edition: int = Field(0, ge=0, lt=2**31)
    roster: tuple[Member, ...] = Field(max_length=MAX_SITES)  # empty until the sites are enrolled

    @field_validator("task")
    @classmethod
    def _task_is_known(cls, task: str) -> str:
        if task not in TASKS:
            raise ValueError(f"Choose from: {', '.join(TASKS)}")
        return task

    @model_validator(mode="after")
    def _roster_is_usable(self) -> Self:
        for field in IDENTITY:
            if len({getattr(member, field) for member in self.roster}) < len(self.roster):
                raise ValueError(f"two sites in the roster share a {field}. Give each its own")
        public_signing_key(self.server_key)
        if self.roster and len(self.trainers) < 2:
            raise ValueError(
                "a study needs at least two sites that train. Give all requests at once"
            )
        if self.roster and self.edition <= 1:
            self.settings.threshold_for(len(self.roster))
        return self

    @model_validator(mode="after")
    def _network_fits_the_task(self) -> Self:
        for name, wanted in TASKS[self.task].network.items():
            if getattr(self.settings, name) != wanted:
                raise ValueError(f"{self.task} needs {name} = {wanted}")
        TASKS[self.task].check_measurement_count(self.settings)
        return self

    @cached_property
    def members(self) -> dict[str, Member]:
        return {member.name: member for member in self.roster}

    @property
    def threshold(self) -> int:
        """Any group of this size holds two sites that train."""
        evaluators = len(self.roster) - len(self.trainers)
        return max(self.settings.nearest_threshold(len(self.roster)), evaluators + 2)

    @property
    def trainers(self) -> list[str]:
        return [member.name for member in self.roster if not member.evaluates_only]

    @cached_property
    def digest(self) -> bytes:
        return digest("study", self._written())

    @cached_property
    def charter(self) -> bytes:
        return digest("charter", self._written("edition", "roster"))

    def changed(self, **changes: object) -> Self:
        values = {name: getattr(self, name) for name in self.model_fields_set}
        return self.checked(values | changes, "The study")

    def with_roster(self, members: Iterable[Member]) -> Self:
        return self.changed(edition=self.edition + 1, roster=tuple(members))

    def _written(self, *left_out: str) -> str:
        """The keys in the file, so that a setting added by a later release alters no hash."""
        written = self.model_dump(
            mode="json", exclude=set(left_out), exclude_unset=True, exclude_none=True
        )
        return json.dumps(written, sort_keys=True)
