import json

import PIL.Image
import pytest

from histodg.config import ShardSettings, SimulatorSettings
from histodg.diagnosis.survey import diagnose
from histodg.errors import UserError
from histodg.shards.index import Index, Location, read_index
from histodg.shards.pack import pack_dataset
from histodg.sources.simulator import Simulator


def simulated(folder, **dials):
    simulator = Simulator(SimulatorSettings(**{"covariate": 0, "patches": 20, **dials}))
    location = Location(folder / "shards", folder / "index")
    pack_dataset(simulator.info, simulator.patches_of, location, ShardSettings())
    return read_index(location)


@pytest.mark.slow
@pytest.mark.parametrize("dial", ["none", "covariate", "prior", "class_conditional"])
def test_each_dial_moves_its_own_measure_and_raises_no_other_alarm(tmp_path, dial):
    dials = {} if dial == "none" else {dial: 1}
    shifts = diagnose(simulated(tmp_path, seed=1, **dials)).shifts
    assert [name.replace("-", "_") for name, shift in shifts.items() if shift.found] == [*dials]


def test_the_posterior_dial_gives_the_same_pictures_other_labels():
    before, after = (
        list(Simulator(SimulatorSettings(sites=2, slides=1, posterior=dial)).patches_of("site_a"))
        for dial in (0, 1)
    )
    assert [patch.image for patch in before] == [patch.image for patch in after]
    assert [patch.label for patch in before] != [patch.label for patch in after]


def test_unknown_groups_are_warned_of_and_too_few_patches_refused(packed):
    index = read_index(Location.of(packed, "demo"))
    ungrouped = Index(index.location, index.description, index.patches.assign(group=""))
    assert "site_a has no groups to hold out" in diagnose(ungrouped).warnings[0]
    with pytest.raises(UserError, match="10 patches in every domain"):
        diagnose(Index(index.location, index.description, index.patches.iloc[:75]))


@pytest.mark.slow
def test_the_command_builds_the_shards_and_writes_its_findings(workspace, shell):
    workspace.params.write_text(workspace.params.read_text().replace("patches: 60", "patches: 8"))
    output = shell("histodg", "diagnose", "demo", "--out", "found", "--backbone", "tiny")
    assert "demo (synthetic)" in output
    assert "needs repeated labels" in output
    assert "run `histodg sweep -d demo -a ERM --trials 3`" in output
    found = json.loads((workspace.root / "found" / "diagnosis.json").read_text())
    assert found["shifts"]["covariate"]["found"]
    assert found["domains"]["site_a"]["eosin density"] > 0
    assert PIL.Image.open(workspace.root / "found" / "embedding.png").width > 1000
