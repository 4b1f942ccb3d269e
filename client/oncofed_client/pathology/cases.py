"""From a manifest's row to labelled patches: cut from a slide, or taken as they come."""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageOps
from PIL.ExifTags import Base

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.pathology.ome import require_single_plane
from oncofed_client.pathology.patches import Cut, Patches, Pixels
from oncofed_client.pathology.picture import jpeg, slide_picture
from oncofed_client.pathology.quality import check_patch
from oncofed_client.pathology.sampling import normal_centres, tumour_centres
from oncofed_client.pathology.slide import Slide, has_slide_metadata, slide_file
from oncofed_client.pathology.tiler import Tiler
from oncofed_client.pathology.tiling import Tiling
from oncofed_client.pathology.tissue import Survey
from oncofed_client.pathology.tumour import masked_tumour, outlined_tumour
from oncofed_client.source import Source
from oncofed_common.arrays import Doubles
from oncofed_common.hashing import digest, file_hash

MAX_PATCH_SIDE = 1024
_MIN_ON_TISSUE = 0.5


class FoundTissue:
    """A case whose files are there. Nothing is decoded until `process`."""

    def __init__(self, tiling: Tiling, source: Source) -> None:
        if "image" not in source.images:
            raise UnusableImageError("it has no image")
        self._tiling, self._source, self._path = tiling, source, source.images["image"].path
        self._drawn = [found for found in (source.annotation, source.mask) if found]
        for location in (source.images["image"], *self._drawn):
            if not location.exists():
                raise UnusableImageError(f"{location.path.name} does not exist")
        if len(self._drawn) > 1:
            raise UnusableImageError("it has both an annotation and a mask; keep one")
        self.slide_file = _slide_file(source)

    def key(self) -> str:
        source = self._source
        try:
            contents = [self._content_hash(), *(file_hash(drawn.path) for drawn in self._drawn)]
        except OSError as error:
            name = Path(error.filename or self._path).name
            raise UnusableImageError(f"{name} cannot be read ({error.strerror})") from None
        stated = (source.mpp, source.tumour_groups, source.normal_groups, source.jpeg_quality)
        # A slide's label decides whether it is refused, so it is a part of what is cached.
        label = str(source.label) if self.slide_file else ""
        return digest(repr(self._tiling), repr(stated), label, *contents).hex()

    def findings(self) -> list[Finding]:
        return []

    def process(self) -> tuple[Cut, list[str]]:
        """Also gives the image's fingerprint."""
        if self.slide_file is None:
            cut = self._take_patch()
            return cut, [digest(cut.patches.pixels.data).hex()[:32]] * (not cut.findings)
        with closing(Slide(self.slide_file, self._source.mpp)) as slide:
            tiler = Tiler(slide, self._tiling, self._source.jpeg_quality)
            return self._cut(tiler), [digest(tiler.survey.overview.data).hex()[:32]]

    def _content_hash(self) -> str:
        """MRXS and DICOM slides lie in several files."""
        file = self.slide_file or self._path
        if file.is_dir():
            raise UnusableImageError("the folder holds no slide; name a file")
        folder = file.with_suffix("") if file.suffix.lower() == ".mrxs" else self._path
        others = sorted(f for f in folder.iterdir() if f.is_file()) if folder.is_dir() else []
        levels = ""
        if self.slide_file:  # OpenSlide finds a DICOM file's other levels beside it
            with closing(Slide(file, self._source.mpp)) as slide:
                levels = repr(sorted(p for p in slide.properties.items() if "level" in p[0]))
        return digest(levels, *map(file_hash, (file, *others))).hex()

    def _cut(self, tiler: Tiler) -> Cut:
        survey, count = tiler.survey, self._tiling.patches_per_slide
        tumour, random = self._tumour(tiler.slide), np.random.default_rng(0)
        positive = tumour_centres(tumour, survey.tile_side, count // 2, random)
        negative = normal_centres(survey, tumour, count - len(positive), random)
        labels = [1] * len(positive) + [0] * len(negative)
        if not labels:
            raise UnusableImageError("no tissue was found")
        pixels = tiler.patches(np.r_[positive, negative])
        findings = [*tiler.findings, *_misplaced(survey, positive)]
        picture = slide_picture(survey, tumour, pixels, labels)
        tumor_area_mm2 = tumour.area * (tiler.slide.mpp / 1000) ** 2
        return Cut(Patches(pixels), labels, findings, picture, tumor_area_mm2)

    def _tumour(self, slide: Slide) -> shapely.Geometry:
        source, tumour = self._source, shapely.union_all([])
        if source.annotation:
            groups = (source.tumour_groups, source.normal_groups)
            tumour = outlined_tumour(source.annotation.path, slide, *groups)
        elif source.mask:
            tumour = masked_tumour(source.mask.path, slide)
        if source.label == 1 and not tumour.area:
            raise UnusableImageError(
                "it is labelled as tumour, and none is outlined; give an 'annotation' or a 'mask'"
            )
        if source.label == 0 and tumour.area:
            name = self._drawn[0].path.name
            raise UnusableImageError(f"it is labelled normal, and {name} has tumour; correct one")
        return tumour

    def _take_patch(self) -> Cut:
        if self._drawn:
            raise UnusableImageError("outlines are for slides; a patch has only its row's label")
        image, side = _read_patch(self._path), self._tiling.side
        findings = []
        span = max(image.size) * (self._source.mpp or 0)
        if span and not 0.7 < span / self._tiling.microns < 1.4:
            text = f"it spans {span:.0f} µm, and a tile {self._tiling.microns:.0f}"
            findings.append(Finding("resolution", text))
        pixels: Pixels = np.asarray(ImageOps.pad(image, (side, side), color="white"))
        # The padding is left out, since it would be taken for the color of the glass.
        unpadded = np.asarray(ImageOps.contain(image, (side, side)))
        # Glass, dust and soft focus are ordinary in one patch, and its label still holds.
        findings += [replace(found, holds=False) for found in check_patch(unpadded)]
        patches = self._tiling.finished(pixels[None], self._source.jpeg_quality)
        picture = jpeg(Image.fromarray(patches[0]))
        return Cut(Patches(patches), [], findings, picture, tumor_area_mm2=None)


def slide_of(source: Source) -> Path | None:
    """The file to open, if the case is a slide. None for a patch, and for what is unusable."""
    try:
        return _slide_file(source)
    except KeyError, OSError, UnusableImageError:
        return None


def _slide_file(source: Source) -> Path | None:
    """OpenSlide opens a small tiled TIFF too. Without outlines or slide metadata it is a patch."""
    file = slide_file(source.images["image"].path)
    if file is None or source.annotation or source.mask or has_slide_metadata(file):
        return file
    with suppress(OSError, Image.DecompressionBombError), Image.open(file) as image:
        return None if max(image.size) <= MAX_PATCH_SIDE else file
    return file


def _read_patch(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            if max(image.size) <= MAX_PATCH_SIDE:
                require_single_plane(str(image.getexif().get(Base.ImageDescription)), image.size)
                if image.mode in ("I", "F") or image.mode.startswith("I;"):
                    raise UnusableImageError("it is not 8-bit colour; export it as RGB")
                opaque = Image.new("RGBA", image.size, "white")
                return Image.alpha_composite(opaque, image.convert("RGBA")).convert("RGB")
    except Image.DecompressionBombError:
        pass
    except OSError, SyntaxError, ValueError:
        raise UnusableImageError(
            "it is cut short, or is neither a slide nor a JPEG, PNG or TIFF; copy it again"
        ) from None
    raise UnusableImageError(
        f"it is over {MAX_PATCH_SIDE} pixels wide, so no patch, and OpenSlide cannot open it; copy "
        "it again, or save it as a tiled TIFF"
    )


def _misplaced(survey: Survey, tumour_centres: Doubles) -> list[Finding]:
    """Outlines at another scale would leave the true tumour to pass for normal."""
    columns, rows = (tumour_centres // survey.scale).astype(int).T
    on_tissue = survey.tissue[
        rows.clip(0, survey.tissue.shape[0] - 1), columns.clip(0, survey.tissue.shape[1] - 1)
    ]
    if len(on_tissue) and on_tissue.mean() < _MIN_ON_TISSUE:
        return [Finding("outlines", "they lie mostly on glass; are they this slide's?")]
    return []
