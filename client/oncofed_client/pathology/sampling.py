"""Where to cut a slide's training patches. Each function gives their centres, as [x, y]."""

import numpy as np
import shapely

from oncofed_client.pathology.tissue import Survey
from oncofed_common.arrays import Doubles

_STEPS_PER_TILE = 3  # tumour patches may overlap, since a focus can be smaller than one
_TRIES_PER_PATCH = 50
# Outlines are drawn by hand, so a normal patch keeps this many sides away from them.
_CLEARANCE = 0.5


def tumour_centres(
    tumour: shapely.Geometry, side: float, count: int, random: np.random.Generator
) -> Doubles:
    """Each centre lies in the tumour. Foci take turns, so that a large one hides no small one."""
    foci = [focus for focus in shapely.get_parts(tumour) if focus.area]
    centres, turns = [np.empty((0, 2))], [np.empty(0)]
    for place in random.permutation(len(foci))[:count]:
        left, top, right, bottom = (focus := foci[place]).bounds
        tried = random.uniform((left, top), (right, bottom), (_TRIES_PER_PATCH * count, 2))
        shapely.prepare(focus)
        inside = tried[shapely.contains_xy(focus, tried[:, 0], tried[:, 1])]
        inside = np.r_[inside, shapely.get_coordinates(focus.representative_point())]
        firsts = np.unique(inside // (side / _STEPS_PER_TILE), axis=0, return_index=True)[1]
        centres.append(inside[np.sort(firsts)][:count])
        turns.append(np.arange(len(centres[-1]), dtype=float))
    return np.concatenate(centres)[np.argsort(np.concatenate(turns), kind="stable")[:count]]


def normal_centres(
    survey: Survey, tumour: shapely.Geometry, count: int, random: np.random.Generator
) -> Doubles:
    """Of tiles with tissue, and with no tumour in or beside them."""
    side = survey.tile_side
    centres = (random.permutation(np.argwhere(survey.tiles)[:, ::-1]) + 0.5) * side
    reach, clear = (0.5 + _CLEARANCE) * side, np.empty((0, 2))
    shapely.prepare(tumour)
    for start in range(0, len(centres), max(count, 1)):
        if len(clear) < count:
            x, y = (tried := centres[start : start + count]).T
            near = shapely.intersects(
                tumour, shapely.box(x - reach, y - reach, x + reach, y + reach)
            )
            clear = np.r_[clear, tried[~near]]
    return clear[:count]
