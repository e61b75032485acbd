"""The split of a domain, as one run makes it."""

import numpy as np
import pandas as pd

from histodg.errors import UserError
from histodg.runs.record import RunSpec
from histodg.shards.splits import Split as Split
from histodg.shards.splits import split_bags as split_bags
from histodg.shards.splits import split_domain as split_domain


def split_of(spec: RunSpec, domain: str, samples: pd.DataFrame) -> Split:
    """Splits the domain whose rows of the index are `samples`."""
    labels, groups = samples["label"].to_numpy(np.int64), samples["group"].to_numpy(str)
    fraction = spec.protocol.validation_fraction
    if spec.data.kind != "patches":
        return split_bags(domain, labels, groups, fraction, spec.trial)
    try:
        return split_domain(domain, labels, groups, spec.protocol.split_by, fraction, spec.trial)
    except UserError:
        if not (spec.roles and domain in spec.roles.test):
            raise
    # Nothing can leak within a domain that is only scored, so a single patient will do.
    return split_domain(domain, labels, groups, "patch", fraction, spec.trial)
