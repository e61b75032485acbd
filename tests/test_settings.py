"""params.yaml, method names and the plan that they give."""

from itertools import product

import pytest
from small import REPOSITORY, settings_with

from histodg._util.yaml_text import edit_params, parse_yaml
from histodg.algorithms import ALGORITHMS
from histodg.config import Settings, load_settings
from histodg.dataset import Recipe
from histodg.errors import UserError
from histodg.hyperparameters import draw_values
from histodg.planning.checks import check_settings
from histodg.planning.methods import Method
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_runs


def test_params_yaml_lists_every_setting_so_that_dvc_can_set_it():
    shipped = load_settings(REPOSITORY / "params.yaml")
    assert shipped.model_fields_set == set(Settings.model_fields) - {"defaults", "preset_wins"}
    for _, section in shipped:
        if hasattr(section, "model_fields_set"):
            assert section.model_fields_set == set(type(section).model_fields)


def test_an_exponent_without_a_point_is_a_number(tmp_path):
    (tmp_path / "params.yaml").write_text("hparams:\n  lr: 1e-5\n")
    assert load_settings(tmp_path / "params.yaml").fixed_hparams == {"lr": 0.00001}


def test_overrides_are_written_as_for_dvc():
    overrides = ["algorithms=[IRM, CORAL+SWAD]", "+hparams.tau=1e-1", "search.lr.pow10=[-3,-2]"]
    settings = load_settings(REPOSITORY / "params.yaml", overrides)
    assert settings.algorithms == ["IRM", "CORAL+SWAD"]
    assert (settings.fixed_hparams, settings.search["lr"].pow10) == ({"tau": 0.1}, (-3, -2))
    with pytest.raises(UserError, match=r"like -S train\.steps=500"):
        load_settings(REPOSITORY / "params.yaml", ["train.steps"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": "dmeo"}, "Did you mean 'demo'"),
        ({"algorithms": ["CORALL"]}, "Did you mean 'CORAL'"),
        ({"algorithms": ["CORAL+StainAugg"]}, "Did you mean 'StainAug'"),
        ({"algorithms": ["CORAL+IRM"]}, "more than one rule"),
        ({"algorithms": []}, "algorithms cannot be"),
        ({"train": {"step": 5}}, "Did you mean 'train.steps'"),
        ({"trian": {}}, "Did you mean 'train'"),
        ({"train": {"steps": 0}}, "train.steps cannot be 0"),
        ({"train": {"steps": True}}, "train.steps cannot be True"),
        ({"train": {"backbone": "resnet18.a1_in1"}}, "Did you mean 'resnet18.a1_in1k'"),
        ({"train": {"backbone": "gone.safetensors"}}, "gone.safetensors, which is not a file"),
        ({"split": {"by": "groups"}}, "Did you mean 'group'"),
        ({"hparams": {"batchsize": 4}}, "Did you mean 'batch_size'"),
        ({"hparams": {"batch_size": 2.5}}, "batch_size must be a whole number"),
        ({"hparams": {"lr": "fast"}}, "lr must be a number"),
        ({"hparams": {"lr": [1, 2]}}, "use search.lr"),
        ({"search": {"lr": {"pow": [1, 2]}}}, "Did you mean 'search.lr.pow"),
        ({"search": {"dropout": {"uniform": [0, 2]}}}, "dropout must be"),
        ({"search": {"dropout": {"choice": [0, 7, 0]}}}, "dropout must be"),
        ({"search": {"lr": {"pow10": [1, 1000]}}}, "give exponents"),
        ({"report": {"selection": "leave-one-domain-out"}}, "sweep.leave_one_domain_out"),
        ({"shards": {"variants": ["makenko"]}}, "Did you mean 'macenko'"),
    ],
)
def test_a_wrong_name_or_value_is_refused_with_the_nearest_valid_one(packed, changes, message):
    with pytest.raises(UserError, match=message):
        check_settings(settings_with(**changes), packed)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("erm", "ERM"),
        ("ERM+macenko", "Macenko"),
        ("ssl", "SSL"),
        ("stainaug + coral", "CORAL+StainAug"),
        ("ERM+SSL+StainAug", "ERM+SSL+StainAug"),
        ("swad+Macenko+groupdro", "GroupDRO+Macenko+SWAD"),
        ("CORAL+facebook/dinov2-small", "CORAL+facebook/dinov2-small"),
    ],
)
def test_a_method_has_one_name(written, name):
    assert Method.parse(written).name == name
    assert Method.parse(name) == Method.parse(written)


def test_methods_meet_the_same_draws_and_fixed_values_are_not_searched(packed):
    changes = {"algorithms": ["ERM", "CORAL", "erm"], "sweep": {"draws": 3, "trials": 2}}
    specs = plan_runs(settings_with(**changes), packed)
    assert len({spec.key for spec in specs}) == len({spec.name for spec in specs}) == 2 * 3 * 3 * 2
    assert len({(spec.draw, spec.trial, spec.hparams["lr"]) for spec in specs}) == 6
    assert len({spec.hparams["lr"] for spec in specs}) == 1 + 2 * 2
    assert {spec.hparams["batch_size"] for spec in specs} == {5}
    assert {s.hparams.get("penalty_weight") for s in specs if s.draw == 0} == {None, 1}


@pytest.mark.parametrize("frozen", [False, True])
def test_every_searched_range_varies(packed, frozen):
    settings = settings_with(train={"frozen": frozen, "steps": 250 if frozen else 5000})
    for name, recipe in product([*ALGORITHMS, "SSL"], [Recipe(), Recipe(large_batches=True)]):
        space = ResolvedMethod.of(name, settings, packed).space(recipe)
        draws = [draw_values(space, draw, 0) for draw in range(1, 13)]
        varying = {key for key in space if len({values[key] for values in draws}) > 1}
        assert varying == {key for key, parameter in space.items() if parameter.search}, name


def test_a_default_warm_up_ends_within_the_run_and_a_set_one_is_warned_of(packed, capsys):
    def warm_up(steps):
        settings = settings_with(algorithms=["Fishr"], train={"steps": steps})
        return plan_runs(settings, packed)[0].hparams["warmup_steps"]

    assert [warm_up(steps) for steps in (5000, 2000, 1500, 150)] == [1500, 1500, 450, 45]
    check_settings(settings_with(algorithms=["Fishr"], hparams={"warmup_steps": 9}), packed)
    assert "Fishr never leaves its warm-up" in capsys.readouterr().err


def test_a_search_range_can_be_replaced(packed):
    def rates(draws, **search):
        settings = settings_with(sweep={"draws": draws}, search={"lr": search})
        return [spec.hparams["lr"] for spec in plan_runs(settings, packed)]

    assert all(0.2 <= rate <= 0.3 for rate in rates(6, uniform=[0.2, 0.3]))
    assert set(rates(1, uniform=[0.2, 0.3])) == {0.25}
    assert set(rates(1, pow10=[-4, -1])) == {2e-3}  # the default lies in this range


def test_only_what_decides_a_result_is_in_its_key(packed):
    def keys(**changes):
        return {spec.key for spec in plan_runs(settings_with(**changes), packed)}

    assert keys() < keys(sweep={"trials": 2, "draws": 2}, algorithms=["ERM", "CORAL"])
    assert keys() == keys(train={"processes": 2}, hparams={"penalty_weight": 3})
    for changes in [{"train": {"steps": 7}}, {"split": {"by": "patch"}}, {"hparams": {"lr": 0.1}}]:
        assert keys().isdisjoint(keys(**changes))


@pytest.mark.parametrize(
    "written",
    [
        "algorithms:  # which\n\n# Next.\n",
        "algorithms: [ERM]  # which\n\n# Next.\n",
        "algorithms:  # which\n- ERM  # first\n\n# Next.\n",
        "algorithms:  # which\n\n# Next.\n- ERM\n",
        "algorithms:\n  # Before.\n  - ERM\n",
        "algorithms: ERM  # which\n",
        "",
    ],
)
@pytest.mark.parametrize("methods", [[], ["Probe"], ["Probe+Spread+SiteIntercepts"] * 9])
def test_a_list_is_changed_however_it_was_written(written, methods):
    rest = "domains:\n  test:  # these\n  # More.\n  folds: 3\n"
    edited = edit_params(written + rest, {"algorithms": methods, "domains.test": methods})
    assert parse_yaml(edited) == {"algorithms": methods, "domains": {"test": methods, "folds": 3}}
