"""The lungs in a CT with the masses on their surface, which the aerated lung leaves out.

A mass on the pleura or at a hilum indents the aerated lung, and may reach as far into the tissue
behind it, whose density is the same. The envelope closes each indentation and the mediastinum,
and extends outward from them by more than the radius of a 4 cm mass.
"""

from scipy import ndimage

from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation.lungs import SPACING_MM, find_aerated_lungs
from oncofed_client.radiology.segmentation.morphology import Mask, closed, dilated

_BLOCK_MM = 2 * SPACING_MM  # the large radii need no finer grid
_CLOSING_MM = 66
_MARGIN_MM = 12
_MIN_INDENTATION_MM = 6
_INDENTATION_MARGIN_MM = 27


def segment_lung_envelope(scan: Scan) -> Mask:
    """Return the mask on the coarse RAS grid of `scan`."""
    lungs, body = find_aerated_lungs(scan)
    blocks = ndimage.maximum_filter(lungs, 2, origin=-1)[::2, ::2, ::2]
    hull = closed(blocks, _CLOSING_MM / _BLOCK_MM)
    indentations = hull & ~dilated(blocks, _MIN_INDENTATION_MM / _BLOCK_MM)
    envelope = dilated(hull, _MARGIN_MM / _BLOCK_MM)
    envelope |= dilated(indentations, _INDENTATION_MARGIN_MM / _BLOCK_MM)
    for axis, length in enumerate(lungs.shape):
        envelope = envelope.repeat(2, axis).take(range(length), axis)
    return envelope & body
