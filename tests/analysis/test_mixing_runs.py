import pytest
from fake_runs import make_run

from histodg.analysis.comparability import check_comparable, conflicts, narrow
from histodg.errors import UserError
from histodg.hyperparameters import SHARED, Hyperparameter
from histodg.runs.collection import Gathered
from histodg.runs.record import CodeStamp


def found(*runs):
    return [conflict.name for conflict in conflicts(runs)]


@pytest.mark.parametrize(
    ("change", "name", "value"),
    [
        ({"steps": 500}, "steps", "500"),
        ({"rotate": False}, "rotate", "false"),
        ({"fingerprint": "0123"}, "data", "0123"),
        ({"code": CodeStamp(training=2, method="m1")}, "training", "2"),
        ({"code": CodeStamp(training=1, method="m2")}, "version", "m2"),
        ({"hparams": {"lr": 1e-3}}, "hparams.lr", "0.001"),
        ({"method": "CORAL", "hparams": {"lr": 1e-3}}, "hparams.lr", "0.001"),
        ({"method": "SSL", "hparams": {"lr": 1e-3}}, "hparams.lr", "0.001"),
        ({"dataset": "other", "backbone": "big"}, "backbone", "big"),
    ],
)
def test_a_mix_is_refused_with_the_filter_that_mends_it(change, name, value):
    usual, odd = make_run(), make_run(**change)
    with pytest.raises(UserError, match=f"--where {name}={value}  1 run of") as refusal:
        check_comparable([usual, odd], mix=False)
    assert "--current" in str(refusal.value)
    assert "--mix" in str(refusal.value)
    assert narrow(Gathered([usual, odd]), conditions=[f"{name}={value}"]).records == [odd]
    assert narrow(Gathered([usual, odd]), conditions=[f"{name}!={value}"]).records == [usual]
    (warning,) = check_comparable([usual, odd], mix=True)
    assert value in warning


def test_differences_that_the_protocol_intends():
    assert not found(make_run(), make_run(dataset="x", fingerprint="1", eval_every=3, rotate=False))
    assert not found(make_run(), make_run("IRM", code=CodeStamp(training=1, method="m2")))
    assert not found(make_run(), make_run(draw=1, hparams={"lr": 1e-4}))
    assert not found(make_run(draw=1), make_run("SSL+StainAug", draw=1, hparams={"lr": 1e-5}))
    assert not found(
        *(make_run(m, hparams={"batch_size": n}) for m, n in (("ERM", 32), ("ARM", 8)))
    )
    assert not found(*(make_run(m, hparams={"penalty_weight": len(m)}) for m in ("IRM", "CORAL")))


def test_a_plug_in_may_have_its_own_learning_rate():
    runs = [make_run(), make_run("Mine", hparams={"lr": 0.1})]
    spaces = {"ERM": SHARED, "Mine": {"lr": Hyperparameter(0.1)}}
    assert check_comparable(runs, mix=False, space_of=lambda _, method: spaces[method]) == []
    with pytest.raises(UserError, match=r"hparams\.lr=0\.1"):
        check_comparable(runs, mix=False, space_of=lambda *_: SHARED)


def test_choosing_one_datasets_fingerprint_keeps_the_other_datasets():
    runs = [make_run(fingerprint="1"), make_run(fingerprint="2"), make_run(dataset="other")]
    assert narrow(Gathered(runs), conditions=["data=2"]).records == runs[1:]


def test_filters_apply_to_missing_runs_too():
    missing = ["toy/IRM/a-draw0-trial0", "toy/ERM/b-draw0-trial0", "toy/ERM/a-draw0-trial0"]
    kept = narrow(Gathered([make_run(), make_run("CORAL")], missing), methods=["ERM"])
    assert (kept.records, kept.missing) == ([make_run()], ["toy/ERM/b-draw0-trial0"])


@pytest.mark.parametrize("typed", ["HEDJitter+LoRA", "lora + hedjitter+ERM"])
def test_a_method_is_found_as_it_was_typed_for_the_sweep(typed):
    runs = [make_run(name) for name in ("ERM+LoRA+HEDJitter", "CORAL+LoRA+HEDJitter", "ERM")]
    assert narrow(Gathered(runs), methods=[typed]).records == runs[:1]


def test_a_run_repeated_for_leave_one_domain_out_counts_once():
    richer = make_run(score_every_checkpoint=True)
    assert narrow(Gathered([make_run(), richer])).records == [richer]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"methods": ["EMR"]}, "Did you mean 'ERM'"),
        ({"datasets": ["toys"]}, "Did you mean 'toy'"),
        ({"conditions": ["step=200"]}, "Did you mean 'steps'"),
        ({"conditions": ["steps"]}, "NAME=VALUE"),
        ({"conditions": ["steps=many"]}, "They have: 200"),
        ({"conditions": ["steps!=200"]}, "No run passes"),
    ],
)
def test_wrong_filters(filters, message):
    with pytest.raises(UserError, match=message):
        narrow(Gathered([make_run()]), **filters)
