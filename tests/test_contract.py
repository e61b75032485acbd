import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from histodg.algorithms import ALGORITHMS, Adam, Algorithm, Learner, contract, register, space
from histodg.algorithms.contract import Toy, toy_settings
from histodg.algorithms.distributed import World
from histodg.errors import UserError
from histodg.hyperparameters import Hyperparameter, uniform

NAMES = list(ALGORITHMS)
# test_capture.py replays every rule, at a fraction of this clause's cost.
CLAUSES = [clause for clause in contract.CLAUSES.values() if clause is not contract.can_be_captured]


@pytest.mark.slow
@pytest.mark.parametrize("clause", CLAUSES, ids=lambda clause: clause.__name__)
@pytest.mark.parametrize("name", NAMES)
def test_every_rule_meets_the_contract(name, clause):
    clause(ALGORITHMS[name])  # raises Breach


class ForgottenModule(Algorithm):
    def build(self):
        self.projector = nn.Linear(self.width, self.width)

    def optimizers(self):
        return {"main": Adam([self.backbone, self.head])}

    def objective(self, out):
        return out.penalized(1.0, self.projector(out.features).square().mean())


class StopsAfterWarmup(Algorithm):
    hyperparameters = space(warmup_steps=Hyperparameter(5000))

    def objective(self, out):
        self.after_warmup(self.hp.warmup_steps, lr=0.0)
        return {"loss": out.risk}


class InfiniteAfterWarmup(StopsAfterWarmup):
    def objective(self, out):
        return {"loss": out.risk * (math.inf if self.after_warmup(self.hp.warmup_steps) else 1)}


class BinaryOnly(Algorithm):
    def classify(self, features):
        return self.head(features)[..., : self.classes if self.training else 2]


class NoisyPrediction(Algorithm):
    def classify(self, features):
        return self.head(features + torch.randn_like(features))


class CentresTestBatches(Algorithm):
    def classify(self, features):
        return self.head(features - features.mean(1, keepdim=True))


class HiddenState(Algorithm):
    calls = 0

    def objective(self, out):
        self.calls += 1
        return out.penalized(self.calls, out.logits.square().mean())


class HidesDivergence(Algorithm):
    def objective(self, out):
        return {"loss": out.risk.nan_to_num()}


class Ascends(Algorithm):
    def objective(self, out):
        return {"loss": -out.risk}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "clause", "finding"),
    [
        (ForgottenModule, contract.moves_every_parameter, "projector.weight, projector.bias"),
        (StopsAfterWarmup, contract.moves_every_parameter, "head.weight"),
        (InfiniteAfterWarmup, contract.has_finite_terms, "loss is inf at step 2"),
        (BinaryOnly, contract.predicts_deterministically, "3 classes"),
        (NoisyPrediction, contract.predicts_deterministically, "predictions differ"),
        (CentresTestBatches, contract.predicts_deterministically, "uses_test_batches"),
        (HiddenState, contract.resumes_exactly, "buffers"),
        (HidesDivergence, contract.reports_divergence, "hides"),
        (Ascends, contract.learns, "accuracy"),
    ],
)
def test_the_contract_catches_a_broken_rule(rule, clause, finding):
    with pytest.raises(contract.Breach, match=finding):
        clause(rule)


def test_the_contract_catches_a_range_beyond_its_bounds():
    class Wide(Algorithm):
        hyperparameters = space(share=Hyperparameter(0.5, uniform(0, 2), most=1))

    with pytest.raises(UserError, match="share"):
        contract.has_valid_ranges(Wide)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_one_training_domain_still_trains(name):
    toy = Toy(ALGORITHMS[name], toy_settings(ALGORITHMS[name], 0), domains=1)
    learner = toy.learner()
    toy.train(learner, 2)
    before = learner.model.backbone[0].weight.clone()
    assert all(terms["loss"].isfinite() for terms in toy.train(learner, 4))
    assert learner.predict(toy.unseen()[0]).isfinite().all()
    assert not torch.equal(before, learner.model.backbone[0].weight)


@pytest.fixture(scope="module")
def make_vit():
    import timm

    def make():
        return timm.create_model(
            "vit_tiny_patch16_224", num_classes=0, img_size=8, patch_size=4, embed_dim=12, depth=1
        )

    return make


def learner_on(backbone, name, features, seed=0, **hparams):
    rule = ALGORITHMS[name]
    hparams = {**toy_settings(rule, 0), **hparams}
    return Learner(
        rule,
        backbone,
        features=features,
        classes=2,
        domains=2,
        hparams=hparams,
        seed=seed,
        world=World(),
    )


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(2, 4, 3, 8, 8, generator=generator), torch.tensor([[0, 1, 0, 1]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_rules_train_a_vision_transformer(name, make_vit):
    vit = make_vit().to(memory_format=torch.channels_last)
    vit.mask_token = nn.Parameter(torch.ones(12))  # trainable, but never reached
    learner = learner_on(vit, name, 12, weight_decay=0.01)
    before = vit.blocks[0].attn.qkv.weight.clone()
    assert all(learner.step(*batch(step))["loss"].isfinite() for step in range(4))
    assert not torch.equal(before, vit.blocks[0].attn.qkv.weight)
    assert torch.equal(vit.mask_token, torch.ones(12))
    assert learner.predict(batch(9)[0][0]).shape == (4, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ARM", "IGA"])
def test_rules_train_a_hugging_face_transformer(name):
    from transformers import Dinov2Config, Dinov2Model

    class Pooled(Dinov2Model):
        def forward(self, images):
            return super().forward(images).pooler_output

    config = Dinov2Config(
        hidden_size=12, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
    )
    learner = learner_on(Pooled(config), name, 12)
    assert learner.step(*batch(0))["loss"].isfinite()
    assert learner.predict(batch(1)[0][0]).isfinite().all()


def small_cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 2, 7), nn.Tanh(), nn.Flatten())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ERM", "SANDMask", "MLDG", "ARM"])
def test_a_checkpoint_moves_between_memory_layouts(name):
    steady = learner_on(small_cnn().double(), name, 8, lr=0.01)
    moved = learner_on(small_cnn().double().to(memory_format=torch.channels_last), name, 8, lr=0.01)
    batches = [(images.double(), labels) for images, labels in map(batch, range(4))]
    steady.step(*batches[0])
    moved.load_state_dict(steady.state_dict())
    for images, labels in batches[1:]:
        steady.step(images, labels)
        moved.step(images, labels)
    torch.testing.assert_close(moved.model.state_dict(), steady.model.state_dict())


def test_the_seed_alone_decides_heads_and_dropout():
    heads = []
    for seed, disturbance in [(0, 1), (0, 2), (1, 1)]:
        backbone = small_cnn()
        state = torch.manual_seed(disturbance).get_state()
        learner = learner_on(backbone, "SagNet", 8, seed, dropout=0.5)
        learner.step(*batch(0))
        assert torch.equal(torch.get_rng_state(), state)
        heads.append(learner.model.head.weight)
    assert torch.equal(heads[0], heads[1])
    assert not torch.equal(heads[0], heads[2])


def test_dropout_changes_training():
    toy = Toy(ALGORITHMS["ERM"], toy_settings(ALGORITHMS["ERM"], 0))
    dropped = replace(toy, hparams={**toy.hparams, "dropout": 0.5})
    assert toy.train(toy.learner(), 1) != dropped.train(dropped.learner(), 1)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [("ERM", 1, 1), ("ANDMask", 1, 1), ("MLDG", 1, 1), ("SagNet", 2, 2), ("Transfer", 3, 2)],
)
def test_backbone_passes_in_a_step(name, forward, backward):
    backbone, passes = small_cnn(), []
    backbone.register_forward_hook(lambda _, __, z: passes.append((len(z), z.requires_grad)))
    learner_on(backbone, name, 8).step(*batch(0))
    assert sum(samples for samples, _ in passes) == 8 * forward
    assert sum(samples for samples, tracked in passes if tracked) == 8 * backward


def test_arm_widens_the_stem_with_a_copy_of_its_first_channel():
    backbone = small_cnn()
    weight = backbone[0].weight.clone()
    learner_on(backbone, "ARM", 8)
    assert torch.equal(backbone[0].weight, weight[:, [0, 1, 2, 0]])


def test_arm_says_when_it_finds_no_stem():
    with pytest.raises(UserError, match="Conv2d with 3 input channels"):
        learner_on(nn.Flatten(), "ARM", 192)


def test_a_batch_of_the_wrong_shape_is_refused():
    images, labels = batch(0)
    with pytest.raises(ValueError, match="4 images"):
        learner_on(small_cnn(), "ERM", 8).step(images[:, :3], labels)


def test_registering_refuses_what_a_method_name_cannot_hold():
    with pytest.raises(UserError, match="letters, digits"):
        register("A+B")
    with pytest.raises(UserError, match="exists already"):
        register("erm")(Ascends)
    with pytest.raises(UserError, match="must subclass"):
        register("Plain")(nn.Linear)
