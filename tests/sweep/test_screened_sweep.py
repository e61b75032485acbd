"""`histodg sweep --screen`, with a launcher that trains here and records nothing."""

import pytest
from small import SMALL
from sweep_support import written

from histodg._util.yaml_text import edit_params, parse_yaml
from histodg.analysis.results import Results
from histodg.config import parse_settings
from histodg.planning.specs import plan_runs
from histodg.runs.collection import Gathered
from histodg.sweep.executor import train_runs
from histodg.sweep.experiments import experiments_of
from histodg.sweep.history import gather_runs
from histodg.sweep.launch import screened_sweeps
from histodg.sweep.plan import Sweep, saved_plans
from histodg.sweep.request import SweepRequest

METHODS = ["CORAL", "ERM", "GroupDRO", "MMD", "Mixup", "SD"]


def screen(workspace, changes):
    train = {**SMALL["train"], "frozen": True}
    changes = {**SMALL, "train": train, "sweep": {"draws": 2, "trials": 2}, **changes}
    params = edit_params(workspace.params.read_text(), {**changes, "algorithms": METHODS})
    request = SweepRequest(["demo"], params, parse_settings(parse_yaml(params)), {})
    whole = Sweep(
        params=params, baseline="", snapshot="", experiments=experiments_of(workspace, request)
    )
    rounds = []
    for sweep in screened_sweeps(workspace, whole):
        sweep.save(workspace)
        for settings in map(sweep.settings_of, sweep.experiments):
            train_runs(plan_runs(settings, workspace), settings, workspace, workers=1)
        rounds.append(sweep)
    return whole, rounds


@pytest.mark.slow
@pytest.mark.parametrize("test", [[], ["site_c"]])
def test_the_better_methods_and_erm_get_the_runs_of_a_full_sweep(packed, test):
    whole, rounds = screen(packed, {"domains.test": test})

    gathered = gather_runs(packed)
    dropped, full = gathered.screened_out["demo"], {c.method: c for c in whole.experiments}
    assert len(dropped) == 3 and "ERM" not in dropped
    assert not gathered.missing and len(saved_plans(packed)) == 1
    for experiment in rounds[-1].experiments:
        assert experiment.runs.items() <= full[experiment.method].runs.items()
        assert (experiment.name == full[experiment.method].name) == (
            experiment.method not in dropped
        )

    first = [r for r in gathered.records if r.spec.draw == r.spec.trial == 0]
    results = Results(Gathered(first), whole.settings.report)
    table = results.validation if test else results.scores
    score = {m: table("demo", m, None, results.main_metric).mean for m in METHODS}
    kept = set(METHODS) - {*dropped, "ERM"}
    assert min(score[m] for m in kept) >= max(score[m] for m in dropped)

    before = written(packed)
    assert screen(packed, {"domains.test": test})[1] == rounds
    assert written(packed) == before

    whole.only([full["ERM"]]).save(packed)
    assert gather_runs(packed).screened_out["demo"] == dropped
