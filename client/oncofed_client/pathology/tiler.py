"""A slide's tiles as the network takes them, for training and for heat maps alike."""

import numpy as np

from oncofed_client.findings import Finding
from oncofed_client.pathology.patches import Pixels
from oncofed_client.pathology.quality import blur_findings, check_dark_field, stain_findings
from oncofed_client.pathology.slide import Slide
from oncofed_client.pathology.tiling import Tiling, degraded
from oncofed_client.pathology.tissue import Survey
from oncofed_common.arrays import Doubles

_SAMPLED_TILES = 48
_MAX_ENLARGEMENT = 1.5
_MIN_TISSUE_MM2 = 0.05


class Tiler:
    def __init__(self, slide: Slide, tiling: Tiling, jpeg_quality: int | None = None) -> None:
        self.slide, self._tiling, self._jpeg_quality = slide, tiling, jpeg_quality
        self.survey = survey = Survey.of(slide, tiling.microns)
        places = np.random.default_rng(0).permutation(np.argwhere(survey.tiles))[:_SAMPLED_TILES]
        sample = self._read((places[:, ::-1] + 0.5) * survey.tile_side)
        self.stain = tiling.stain_of(degraded(sample, jpeg_quality))
        self.findings = self._judge(sample)

    def patches(self, centres: Doubles) -> Pixels:
        return self.stain.normalised(degraded(self._read(centres), self._jpeg_quality))

    def _read(self, centres: Doubles) -> Pixels:
        side, corners = self._tiling.side, centres - self.survey.tile_side / 2
        read = [self.slide.read((x, y), (side, side), self._tiling.mpp) for x, y in corners]
        return np.array(read, np.uint8).reshape(-1, side, side, 3)

    def _judge(self, sample: Pixels) -> list[Finding]:
        # The overview shows a black background, and the tiles show the stain's true colours.
        findings = check_dark_field(self.survey.overview)
        findings = findings or stain_findings(sample if len(sample) else self.survey.overview)
        area = self.survey.tiles.sum() * (self._tiling.microns / 1000) ** 2
        if area < _MIN_TISSUE_MM2:
            findings.append(Finding("no tissue", f"only {area:.2f} mm² was found"))
        if self.slide.mpp > _MAX_ENLARGEMENT * self._tiling.mpp:
            text = (
                f"{self.slide.mpp:.3g} µm per pixel is too coarse for tiles at {self._tiling.mpp:g}"
            )
            findings.append(Finding("resolution", text))
        elif len(sample):
            findings += blur_findings(sample, holds=True)
        return findings
