import pytest
from fake_runs import make_run
from pydantic import create_model

from histodg.analysis import facets
from histodg.analysis.comparability import check_comparable, conflicts
from histodg.analysis.filters import narrow, without_repeats
from histodg.errors import UserError
from histodg.runs.collection import Gathered
from histodg.runs.record import Components
from histodg.runs.spec import CodeStamp, RunSpec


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
        ({"method": "CORAL", "hparams": {"lr": 5e-5, "head_lr": 0.1}}, "hparams.head_lr", "0.1"),
        ({"method": "CORAL", "backbone": "big"}, "backbone", "big"),
        ({"method": "Robust", "precision": "float16"}, "precision", "float16"),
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
    assert len(str(refusal.value).splitlines()) <= 6
    assert value in check_comparable([usual, odd], mix=True)["toy"]


def test_differences_that_the_protocol_intends():
    assert not found(make_run(), make_run(dataset="x", fingerprint="1", steps=3, backbone="big"))
    assert not found(make_run(), make_run("IRM", code=CodeStamp(training=1, method="m2")))
    assert not found(make_run(), make_run(draw=1, hparams={"lr": 1e-4}))
    assert not found(make_run(draw=1), make_run("SSL+StainAug", draw=1, hparams={"lr": 1e-5}))
    assert not found(
        *(make_run(m, hparams={"batch_size": n}) for m, n in (("ERM", 32), ("ARM", 8)))
    )
    assert not found(*(make_run(m, hparams={"penalty_weight": len(m)}) for m in ("IRM", "CORAL")))


def test_methods_must_agree_on_what_they_have_in_common():
    def run(method, versions=(), owners=(), **hparams):
        record = make_run(method, hparams=hparams)
        record.components = Components(versions=dict(versions), owners=dict(owners))
        return record

    def with_lora(rule, rank):
        return run(f"{rule}+LoRA", owners={"lora_rank": "LoRA"}, lora_rank=rank)

    assert not found(run("ERM"), with_lora("ERM", 4), with_lora("CORAL", 4))
    assert found(with_lora("ERM", 4), with_lora("CORAL", 8)) == ["hparams.lora_rank"]
    assert not found(run("ERM", lr=1), run("Mine", owners={"lr": "Mine"}, lr=2))
    edited = run("Mine", {"Mine": "1"}), run("Mine+StainAug", {"Mine": "2"})
    assert found(*edited) == ["version.Mine"]


def test_a_field_that_nobody_has_declared_free_must_agree(monkeypatch):
    later = create_model("Later", __base__=RunSpec, unheard_of=(list[int], []))
    monkeypatch.setattr(facets, "RunSpec", later)
    runs = [make_run(), make_run("CORAL")]
    for number, run in enumerate(runs):
        run.spec = later(**dict(run.spec), unheard_of=[number])
    assert found(*runs) == ["unheard_of"]


def test_choosing_one_datasets_fingerprint_keeps_the_other_datasets():
    runs = [make_run(fingerprint="1"), make_run(fingerprint="2"), make_run(dataset="other")]
    assert narrow(Gathered(runs), conditions=["data=2"]).records == runs[1:]


def test_filters_apply_to_missing_runs_too():
    missing = ["toy/IRM/a-draw0-trial0", "toy/ERM/b-draw0-trial0", "toy/ERM/a-draw0-trial0"]
    runs = Gathered([make_run(), make_run("CORAL")], missing)
    kept = without_repeats(narrow(runs, methods=["ERM"]))
    assert (kept.records, kept.missing) == ([make_run()], ["toy/ERM/b-draw0-trial0"])


@pytest.mark.parametrize("typed", ["HEDJitter+LoRA", "lora + hedjitter+ERM"])
def test_a_method_is_found_as_it_was_typed_for_the_sweep(typed):
    runs = [make_run(name) for name in ("ERM+LoRA+HEDJitter", "CORAL+LoRA+HEDJitter", "ERM")]
    assert narrow(Gathered(runs), methods=[typed]).records == runs[:1]


def test_a_run_repeated_for_leave_one_domain_out_counts_once():
    richer = make_run(score_every_checkpoint=True)
    assert without_repeats(Gathered([make_run(), richer])).records == [richer]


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
