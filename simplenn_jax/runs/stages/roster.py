"""Who the instances are that a run may score as unseen."""

from typing import NamedTuple

import numpy as np

from simplenn_jax.data.copies import digests_of
from simplenn_jax.data.groups import group_numbers, in_groups_of
from simplenn_jax.trained.inputs import Inputs


class Roster(NamedTuple):
    """Of the validation data, if there is any, and else of the training data."""

    names: np.ndarray  # Files, or else places in the data.
    groups: np.ndarray  # Numbers. The instances of one are left out together.
    is_new: np.ndarray  # False where a model that is scored has learnt from the image, a copy, or its group.
    is_grouped: bool  # Whether the user has groups.


def roster_of(inputs: Inputs) -> Roster:
    init, val = inputs.init, inputs.val
    remembers = init is not None and (init.tuned or not inputs.needs_head)
    learnt = init.seen if init and remembers and init.seen is not None else np.zeros(0, np.uint64)
    if val is None:
        part, places, groups = inputs.train, inputs.places, inputs.groups
        is_known = np.isin(groups, groups[np.isin(inputs.digests, learnt)])
    else:
        part, places, digests = val, inputs.val_places, digests_of(val.images)
        groups = group_numbers(val.groups, len(val), digests)
        is_known = np.isin(digests, np.concatenate([learnt, inputs.digests]))
        is_known |= in_groups_of(inputs.train.groups, val.groups, len(val))
    return Roster(places if part.names is None else part.names, groups, ~is_known, part.groups is not None)
