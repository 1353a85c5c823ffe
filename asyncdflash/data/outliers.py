"""Telling a few very long samples from the rest, so that they do not set a whole job's memory.

The rule reads the data and the settings alone, so a job trains the same on every machine.
"""

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.limits import MAX_CUT_SHARE

# Where long samples are common, an outlier is over this many times as long as nearly all of them.
_OUTLIER_FACTOR = 4


def longest_regular(settings: Settings, depths: np.ndarray) -> int:
    """Return the greatest of the samples' `depths` [samples] that is not an outlier's.

    Outliers are at most `MAX_CUT_SHARE` of the samples. They are longer than a row where no other
    sample is, or far longer than the others. With `data.max_length` set there are none.
    """
    ordered = np.sort(depths)
    if settings.data.max_length or not len(ordered):
        return int(depths.max(initial=0))
    row_length = settings.data.max_sample_tokens
    common = ordered[-1 - int(MAX_CUT_SHARE * len(ordered))]
    limit = row_length if common <= row_length else _OUTLIER_FACTOR * common
    # If they hold most of the tokens even without the longest, they are the traffic itself.
    if 2 * ordered[ordered > limit][:-1].sum() > ordered.sum():
        return int(ordered[-1])
    return int(ordered[ordered <= limit][-1])
