"""The hospital's own limits. No study and no message can change them."""

from typing import Self

from pydantic import Field

from oncofed_common.documents import Document
from oncofed_common.errors import InputError
from oncofed_common.settings import Settings


class Policy(Document):
    max_epsilon_per_study: float = Field(default=8, gt=0)
    max_epsilon_per_patient: float = Field(default=8, gt=0)  # over all studies, for life
    max_delta: float = Field(default=1e-5, gt=0, le=1e-3)
    allow_privacy_off: bool = False

    @classmethod
    def allowing(cls, settings: Settings) -> Self:
        """Exactly this study, for a throwaway ledger."""
        return cls(
            max_epsilon_per_study=settings.epsilon,
            max_epsilon_per_patient=settings.epsilon,
            max_delta=settings.delta,
            allow_privacy_off=not settings.privacy,
        )

    def require_allows(self, settings: Settings) -> None:
        if not settings.privacy:
            problem = None if self.allow_privacy_off else "privacy is off"
        elif settings.epsilon > self.max_epsilon_per_study:
            problem = f"epsilon = {settings.epsilon:g} is above {self.max_epsilon_per_study:g}"
        elif settings.delta > self.max_delta:
            problem = f"delta = {settings.delta:g} is above {self.max_delta:g}"
        else:
            problem = None
        if problem:
            raise InputError(
                f"The study is weaker than this hospital's policy: {problem}. "
                "Ask the coordinator for a stricter study, or decide to change policy.toml."
            )
