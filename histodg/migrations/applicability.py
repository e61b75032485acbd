"""Release 0.1.0 ran rules that compare domains with one training domain too, where they are ERM."""

from collections.abc import Iterable

from histodg.runs.record import RunRecord

RULES_OF_TWO_DOMAINS = frozenset(
    {
        *("ANDMask", "CAD", "CDANN", "CORAL", "CausIRL_CORAL", "CausIRL_MMD", "CondCAD", "DANN"),
        *("EQRM", "Fish", "Fishr", "GroupDRO", "IGA", "MLDG", "MMD", "Mixup", "RDM", "SANDMask"),
        *("TRM", "Transfer", "VREx"),
    }
)
"""Release 0.1.0 ran these with one training domain too, where they are not applicable."""


def trained_on_one_domain(records: Iterable[RunRecord]) -> set[tuple[str, str]]:
    """Find the datasets and methods that have such runs. A table calls them not applicable."""
    return {
        (spec.dataset, spec.method)
        for spec in (run.spec for run in records)
        if spec.held_out
        and not spec.serves_selection_only
        and len(spec.training_domains) == 1
        and spec.method.partition("+")[0] in RULES_OF_TWO_DOMAINS
    }
