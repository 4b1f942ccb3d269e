"""Everything that the server may ask and a site may answer. Replies have no free text."""

from typing import Annotated, Literal

from pydantic import Field

from oncofed_common.calibration import Calibration
from oncofed_common.documents import Record
from oncofed_common.settings import Group
from oncofed_common.slide_calibration import OptionalSlideCalibration, SlideCalibration
from oncofed_common.study import MAX_SITES, SiteName

PROTOCOL_VERSION = 1
MAX_BINS = 64

Counter = Annotated[int, Field(ge=0, lt=2**31)]
Magnitude = Annotated[float, Field(ge=0, le=1e9)]
Bins = Annotated[int, Field(ge=2, le=MAX_BINS, multiple_of=2)]
Hash = Annotated[bytes, Field(min_length=32, max_length=32)]
Signature = Annotated[bytes, Field(max_length=80)]
SumName = Literal["scores", "values"]


class Noised(Record):
    """A sum over patients with Gaussian noise on every entry, paid for in the site's ledger."""

    release: str = Field(pattern=r"^[a-z]+/[a-z]+(-[0-9]+)?$")
    values: tuple[Annotated[float, Field(ge=-1e9, le=1e9)], ...]
    noise_std: Magnitude


class ModelTarget(Record):
    """The global model that a request is about, with the updates that the site still lacks."""

    version: Counter
    digest: Hash
    centre: tuple[float, ...]
    updates_after: Counter
    updates: tuple[bytes, ...]


class Receipt(Record):
    """A site's signed count of its releases. Shown it again, the site can tell a stale ledger."""

    releases: Counter
    signature: str = Field(pattern=r"^([0-9a-f]{2}){1,80}$")


class SumTerms(Record):
    study: Hash  # of the edition whose roster makes the sum
    round: Counter
    name: SumName
    model: Hash
    mask: Hash
    steps: tuple[Annotated[float, Field(ge=1e-20, le=1e12)], ...]
    weights: dict[SiteName, Magnitude] = Field(max_length=MAX_SITES)


class Box(Record):
    sealed: bytes = Field(max_length=20_000)
    signature: Signature


class Dealing(Record):
    upload_hash: Hash
    box: Box


class Request(Record):
    """From the server to a site."""

    receipt: Receipt | None = None  # the site's latest


class Welcome(Request):
    initial_model: bytes = Field(repr=False)


class Validate(Request):
    model: ModelTarget
    bins: Bins


class Train(Request):
    model: ModelTarget
    sit_out: bool  # a site with weight zero follows the model and saves its budget


class Upload(Request):
    terms: SumTerms
    mask: bytes


class Endorse(Request):
    terms: SumTerms
    dealings: dict[SiteName, Dealing]


class Release(Request):
    round: Counter
    name: SumName
    endorsements: dict[SiteName, Signature]


class Evaluate(Request):
    model: ModelTarget
    group: Literal["validation", "test"]
    bins: Bins
    calibration: Calibration


class EvaluateSlides(Request):
    """Asks for a histogram of the validation slides' scores, by slide label."""

    model: ModelTarget
    calibration: Calibration
    slide_calibration: SlideCalibration
    edges: tuple[float, ...] = Field(min_length=1, max_length=MAX_BINS - 1)  # between the bins


class Finish(Request):
    model: ModelTarget
    calibration: Calibration
    slide_calibration: OptionalSlideCalibration = None
    initial_model: bytes = Field(repr=False)  # empty, but for a site that never joined


class Reply(Record):
    """From a site to the server."""


class PaidReply(Reply):
    # The study's cost so far, which follows from public facts alone. None with privacy off.
    epsilon: Magnitude | None
    receipt: Receipt | None = None  # added as the reply is signed


class Joined(PaidReply):
    counts: dict[Group, Noised]  # patients' shares of the negative and the positive label
    features: dict[str, Noised] = Field(max_length=2)  # the study's feature statistics


class Scored(PaidReply):
    histogram: Noised


class Trained(PaidReply):
    has_update: bool  # false if it sat out, or an aborted round has taken this training's update
    has_budget: bool
    tensor_rms: tuple[Magnitude, ...]
    largest_score: Magnitude


class Uploaded(Reply):
    ciphertext: bytes = Field(repr=False)
    boxes: dict[SiteName, Box]


class Endorsed(Reply):
    signature: Signature


class Released(Reply):
    share: bytes = Field(repr=False)


class Finished(Reply):
    """The site holds the final model."""


class Behind(Reply):
    """The site needs the updates after this version."""

    version: Counter


class Refused(Reply):
    reason: Literal["not allowed", "bad box", "failed"]
    dealer: SiteName | None = None
