"""The OME-XML metadata of an OME-TIFF, which OpenSlide and Pillow read as a plain TIFF."""

from xml.etree import ElementTree

from oncofed_client.findings import UnusableImageError

# The schema spells micrometers with U+00B5; other writers use U+03BC or "u".
_MICRONS_PER_UNIT = {
    "pm": 1e-6,
    "nm": 1e-3,
    "\u00b5m": 1,
    "\u03bcm": 1,
    "um": 1,
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
}


def parse_ome_mpp(description: str, size: tuple[int, int]) -> tuple[float, float] | None:
    """Return the µm per pixel in x and y of the image of `size`, or None if none is stated."""
    pixels = _find_pixels_element(description, size)
    if pixels is None:
        return None
    try:
        x, y = (
            float(pixels.get(f"PhysicalSize{axis}", 0))
            * _MICRONS_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "um"), 0)
            for axis in "XY"
        )
    except ValueError:
        return None
    return (x, y) if x else None


def require_single_plane(description: str, size: tuple[int, int]) -> None:
    """Reject an image whose channels are separate planes, since only the first would be read."""
    pixels = _find_pixels_element(description, size)
    if pixels is not None and (channel_count := len(pixels.findall("{*}Channel"))) > 1:
        raise UnusableImageError(
            f"it is an OME-TIFF with {channel_count} channels in separate planes; export it as "
            "one RGB plane (bfconvert -merge, or raw2ometiff --rgb)"
        )


def _find_pixels_element(description: str, size: tuple[int, int]) -> ElementTree.Element | None:
    """Select by `size`, because the file may also describe label and overview images."""
    try:
        root = ElementTree.fromstring(description)
    except ElementTree.ParseError, ValueError:
        return None
    return root.find(f"{{*}}Image/{{*}}Pixels[@SizeX='{size[0]}'][@SizeY='{size[1]}']")
