"""A slide's tumour probability, tile by tile, and what follows from it."""

import io
import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps
from PIL.ImageFilter import MaxFilter
from scipy import ndimage
from scipy.spatial.distance import pdist
from scipy.special import expit
from shapely.geometry import mapping

from oncofed_client.findings import STAYS_IN_HOSPITAL
from oncofed_client.pathology.patches import Pixels
from oncofed_client.pathology.tissue import Survey
from oncofed_client.pathology.tumour import shape_of
from oncofed_common.arrays import Doubles, Floats
from oncofed_common.slide_calibration import SlideCalibration

PICTURE_SIDE = 2000
# Red, green, blue and opacity at half the threshold, at it, and at 1. No H&E slide is yellow.
_SCALE = np.array([[0, 200, 120, 0], [0, 200, 120, 110], [255, 235, 0, 235]])


@dataclass(frozen=True)
class Lesion:
    shape: shapely.Geometry
    size_mm: float  # its longest diameter
    probability: float  # of its likeliest tile


@dataclass(frozen=True)
class HeatMap:
    survey: Survey
    backdrop: Pixels  # the survey's field of view
    logits: Doubles  # like the survey's tiles; NaN where there is no tissue
    threshold: float
    mpp: float
    scanned_corner: tuple[int, int]

    @cached_property
    def probabilities(self) -> Floats:
        """Each tile's probability, which is 0 where there is no tissue."""
        probabilities: Floats = np.nan_to_num(expit(self.logits)).astype(np.float32)
        return probabilities

    def compute_slide_probability(self, calibration: SlideCalibration | None) -> float:
        """Without `calibration`, as in a format 1 model, return the highest 2 x 2 mean."""
        if calibration is None:
            return float(self._steadied.max().clip(0, 1))
        return calibration.compute_probability(self.logits)

    @cached_property
    def _steadied(self) -> Floats:
        """For each tile, the best mean of the four 2 x 2 windows that hold it."""
        means = sliding_window_view(np.pad(self.probabilities, 1), (2, 2)).mean(axis=(2, 3))
        best: Floats = sliding_window_view(means, (2, 2)).max(axis=(2, 3))
        return best

    @cached_property
    def lesions(self) -> list[Lesion]:
        """Touching tiles that reach the threshold alone and with neighbours, the largest first."""
        reached = np.minimum(self.probabilities, self._steadied) >= self.threshold
        is_tumour = self.survey.tiles & reached
        labels, _ = ndimage.label(is_tumour, np.ones((3, 3)))
        lesions, side = [], self.survey.tile_side
        for label, box in enumerate(ndimage.find_objects(labels), start=1):
            own, corner = labels[box] == label, (box[1].start * side, box[0].start * side)
            shape = shapely.transform(shape_of(own, (side, side)), np.array(corner).__add__)
            longest = pdist(shapely.get_coordinates(shape.convex_hull)).max()
            peak = float(self.probabilities[box][own].max())
            lesions.append(Lesion(shape, float(longest * self.mpp / 1000), peak))
        return sorted(lesions, key=lambda lesion: -lesion.size_mm)

    def geojson(self) -> bytes:
        """In QuPath's dialect and coordinates."""
        features = [
            {
                "type": "Feature",
                "geometry": mapping(
                    shapely.transform(lesion.shape, lambda xy: (xy - self.scanned_corner).round(1))
                ),
                "properties": {
                    "objectType": "annotation",
                    "classification": {"name": "Predicted tumor", "color": [255, 200, 0]},
                    "measurements": {"size_mm": lesion.size_mm, "probability": lesion.probability},
                },
            }
            for lesion in self.lesions
        ]
        collection = {"type": "FeatureCollection", "sharing": STAYS_IN_HOSPITAL}
        return json.dumps(collection | {"features": features}).encode()

    def png(self) -> bytes:
        under = ImageOps.contain(Image.fromarray(self.backdrop), (PICTURE_SIDE,) * 2)
        knots = (self.threshold / 2, self.threshold, 1)
        channels = [np.interp(self.probabilities, knots, channel) for channel in _SCALE.T]
        over = Image.fromarray(np.dstack(channels).astype(np.uint8))
        # Shrinking must not thin a small focus away.
        shrink = -(-over.width // under.width)
        over = over.filter(MaxFilter(shrink | 1)) if shrink > 1 else over
        over = over.resize(under.size, Image.Resampling.NEAREST)
        under.paste(over, mask=over)
        file = io.BytesIO()
        under.save(file, "PNG", compress_level=3)
        return file.getvalue()
