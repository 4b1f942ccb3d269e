"""`outcome.json`: how a study ended."""

from oncofed_common.documents import Document
from oncofed_common.metrics import Estimate


class Outcome(Document):
    """What the coordinator knows. Every figure about patients in it is noised."""

    ending: str
    rounds: int
    model_version: int
    sites: int
    sites_without_final_model: list[str]
    epsilon: float | None
    delta: float | None
    parameters: int
    trained_parameters: int
    upload_bytes_per_site_round: int
    download_bytes_per_site_round: int
    threshold: float
    noised_validation_auc: Estimate | None
    noised_test_auc: Estimate | None
