"""Every setting of a study, with its range. docs/settings.md explains them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from oncofed_common.documents import Record

Group = Literal["train", "validation", "test"]
GROUPS: tuple[Group, ...] = ("train", "validation", "test")

Edge = Annotated[int, Field(ge=8, le=512)]
Width = Annotated[int, Field(ge=1, le=4096)]


class Architecture(Record):
    """What `predict` needs to rebuild the network and its input."""

    network: Literal["resnet3d", "mobilenet"] = "resnet3d"
    # A setting that a format 1 file lacks defaults to that format's behavior. Tasks override it.
    preprocessing_version: int = Field(1, ge=1, le=2)
    input_size: tuple[Edge, ...] = Field(min_length=2, max_length=3)  # x, y, and z if it has one
    channels: int = Field(ge=1, le=8)  # the task's sequences, or colours
    trainable: Literal["head", "adapters", "all"]
    stages: int = Field(ge=1, le=7)
    pooling: Literal["average", "contrast", "peak", "pyramid", "paired"]
    centre_features: bool
    scale_features: bool = False
    measurement_count: int = Field(0, ge=0, le=64)  # physical features beside the backbone's
    head_widths: tuple[Width, ...] = Field(max_length=8)
    dropout: float = Field(ge=0, lt=1)

    # For slides and patches alone.
    microns_per_pixel: float | None = Field(None, ge=0.1, le=50)
    normalise_stain: bool | None = None
    patches_per_slide: int | None = Field(None, ge=2, le=5_000)
    orientations: int | None = Field(None, ge=1, le=8)

    @model_validator(mode="after")
    def _fits_the_network(self) -> Self:
        is_flat, size = self.network == "mobilenet", self.input_size
        for name in ("microns_per_pixel", "normalise_stain", "patches_per_slide", "orientations"):
            if (getattr(self, name) is not None) != is_flat:
                raise ValueError(f"{name} is for pathology, and is needed there")
        if not is_flat:
            if len(size) != 3 or self.stages > 4 or self.pooling in ("pyramid", "paired"):
                raise ValueError(
                    "the 3D ResNet takes an input_size of x,y,z, up to 4 stages, and average, "
                    "contrast or peak pooling"
                )
        elif len(size) != 2 or size[0] != size[1] or size[0] < 32:
            raise ValueError("MobileNetV2 takes a square input_size from 32,32")
        elif self.trainable == "adapters":
            raise ValueError("MobileNetV2 has no adapters. Set trainable to head or all")
        elif self.pooling in ("contrast", "peak"):
            raise ValueError("MobileNetV2 takes paired, pyramid or average pooling")
        elif not (self.stages == 7 if self.pooling == "average" else self.stages > 1):
            raise ValueError("MobileNetV2 takes 2 to 7 stages, and all 7 with average pooling")
        return self

    @model_validator(mode="after")
    def _centre_needs_fixed_features(self) -> Self:
        if self.centre_features and self.trainable == "all":
            raise ValueError(
                "centre_features fixes the features' mean once, which trainable=all then moves. "
                "Set centre_features=false"
            )
        return self

    @model_validator(mode="after")
    def _check_measurements(self) -> Self:
        if self.measurement_count and self.preprocessing_version == 1:
            raise ValueError(
                "preprocessing_version=1 computes no physical features. Set measurement_count=0"
            )
        return self

    @property
    def has_slide_calibration(self) -> bool:
        return self.network == "mobilenet" and self.preprocessing_version > 1

    @property
    def feature_statistics(self) -> tuple[str, ...]:
        """What the sites measure of their features, in order."""
        return ("centre", "spread")[: self.centre_features * (1 + self.scale_features)]


class Settings(Architecture):
    pretrained: str = Field("timm/resnet50.a1_in1k", min_length=1)

    measurement_weight: float = Field(1, ge=0.01, le=100)  # relative to the backbone's features

    optimiser: Literal["adam", "sgd", "mime-lite"] = "adam"
    local_epochs: int = Field(ge=1, le=100)
    batch_size: int = Field(ge=1, le=1_000_000)
    learning_rate: float = Field(gt=0, le=10)
    weight_decay: float = Field(1e-4, ge=0, le=1)
    views: int = Field(ge=0, le=64)
    rotation_degrees: float = Field(15, ge=0, le=180)
    translation_mm: float = Field(0, ge=0, le=100)
    intensity_change: float = Field(0.1, ge=0, lt=1)

    privacy: bool = True
    epsilon: float = Field(8, ge=0.1, le=50)
    delta: float = Field(1e-5, ge=1e-9, le=1e-3)
    clip_norm: float = Field(1, ge=1e-6, le=1e3)
    # A patient's summed image gradients are divided by their count, or by its square root.
    patient_gradient: Literal["mean", "sqrt"] = "mean"
    validation_fraction: float = Field(0.1, ge=0, le=0.45)
    test_fraction: float = Field(0.2, ge=0, le=0.45)

    rounds: int = Field(ge=1, le=10_000)
    keep_fraction: float = Field(0.1, ge=0.001, le=1)
    threshold: int | None = Field(None, ge=2)
    sites_per_round: int | None = Field(None, ge=2)
    round_deadline: float = Field(ge=1, le=7 * 86_400)  # seconds
    validate_every: int = Field(ge=1)
    patience: int = Field(10, ge=1)
    weighting: Literal["adaptive", "size"] = "adaptive"
    quality_threshold: float = Field(0.75, ge=0, le=1)
    warmup_rounds: int = Field(ge=0)

    @property
    def architecture(self) -> Architecture:
        return Architecture(**self.model_dump(include=set(Architecture.model_fields)))

    @property
    def validated_versions(self) -> range:
        """The model versions validated during training; the final model has its own budget."""
        return range(self.validate_every, self.rounds, self.validate_every)

    def nearest_threshold(self, sites: int) -> int:
        """t: how many of the sites finish a round and open a sum. Always a majority."""
        return min(max(self.threshold or sites * 4 // 5, sites // 2 + 1), sites)

    def threshold_for(self, sites: int) -> int:
        """For a study's first roster, which the settings must fit as they are."""
        threshold = self.nearest_threshold(sites)
        if self.threshold not in (None, threshold):
            raise ValueError(
                f"threshold = {self.threshold} is refused. With {sites} sites it must be from "
                f"{sites // 2 + 1} to {sites}, so that no two groups can open different sums"
            )
        if self.sites_per_round and self.sites_per_round < threshold:
            raise ValueError(
                f"sites_per_round = {self.sites_per_round} is refused. "
                f"It must be at least the threshold, {threshold}"
            )
        return threshold
