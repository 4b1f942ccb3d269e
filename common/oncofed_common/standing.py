"""What a site and the gateway tell each other outside the rounds, so also while either is busy."""

from pydantic import Field

from oncofed_common.documents import Record
from oncofed_common.messages import Counter, Hash

ROUTE = "/v1/oncofed/standing"
MAX_APPROVALS = 100
HEARTBEAT_SECONDS = 4
AWAY_AFTER_SECONDS = 4 * HEARTBEAT_SECONDS


class StandingReport(Record):
    # The hashes of the editions of the study file that the site's admin has approved.
    approved: tuple[Hash, ...] = Field(max_length=MAX_APPROVALS)


class Standing(Record):
    charter: Hash  # of the study that the server runs
    protocol: int
    time: float
    latest_edition: Counter
    certificate: bytes = Field(max_length=10_000)  # empty, unless the site's has been renewed
