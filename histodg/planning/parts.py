"""The parts of a method that are neither a rule, a stain treatment nor a backbone."""

from dataclasses import dataclass, field

from histodg.hyperparameters import Hyperparameter, Space, choice, pow10, uniform
from histodg.stain import ScannerAug

SWAD, AVERAGED, HEAD_FIRST, LORA = "SWAD", "Averaged", "HeadFirst", "LoRA"
SCANNER_AUG, COMBAT, T3A = "ScannerAug", "ComBat", "T3A"
PROBE, SPREAD, SITE_INTERCEPTS, BALANCED = "Probe", "Spread", "SiteIntercepts", "Balanced"
PER_PATCH = "PerPatch"

HEAD_RATE: Space = {"head_lr": Hyperparameter(1e-3, pow10(-3.5, -2.5))}
"""Without it, the head learns at `lr`."""


@dataclass(frozen=True)
class Part:
    role: str
    """The field of `Method` that it fills."""
    kind: str
    summary: str
    hyperparameters: Space = field(default_factory=dict)
    uses_new_site: bool = False
    """Whether it reads the unlabelled samples of the domain that it is scored on."""
    version: int = 1
    """Raised when its results change, so that its stored runs are not reused."""
    details: str = ""
    """What the manual's reference adds to the summary."""


PARTS = {
    PROBE: Part(
        "probe",
        "linear model",
        "A penalized logistic, ridge or Cox model of frozen features, or of a bag's mean.",
        {"probe_penalty": Hyperparameter(1.0, least=1e-6)},
        details="It takes the place of an update rule, and its backbone is always frozen. Classes "
        "weigh alike. It is validated on the part that is set aside, and then fitted again with "
        "that part. The penalty grows with the number of features, so `probe_penalty` is a "
        "multiple of the usual one, and is not searched.",
    ),
    SPREAD: Part(
        "spread", "for Probe on bags", "Adds each feature's deviation within the bag to its mean."
    ),
    SITE_INTERCEPTS: Part(
        "intercepts",
        "for Probe",
        "Gives each training site an intercept, and a new site their mean.",
        details="The intercepts absorb a site's prevalence, so that the coefficients need not "
        "learn to recognize the site.",
    ),
    PER_PATCH: Part(
        "standardize",
        "colour treatment",
        "Standardizes each image by its own colours, as train.standardize=patch does for all.",
    ),
    BALANCED: Part(
        "balance",
        "sampling",
        "Draws the classes of each site equally often, as train.balance_classes does for all.",
    ),
    SCANNER_AUG: Part(
        "scanner",
        "augmentation",
        "Blur or sharpening, noise, JPEG artefacts and a wide range of scale.",
        ScannerAug.hyperparameters,
        version=ScannerAug.version,
    ),
    LORA: Part(
        "tuning",
        "fine-tuning of a ViT; Hu 2021",
        "Trains a low-rank change to each attention and MLP layer, and no other backbone weight.",
        details="Checkpoints hold only those changes, and a saved model has them merged. With "
        "`lora_dropout`, the result depends on the number of processes.",
    ),
    HEAD_FIRST: Part(
        "start",
        "schedule; Teterwak 2023",
        "Trains the head alone at first, so that a random head does not disturb the backbone.",
        {"head_first_share": Hyperparameter(0.1, uniform(0.05, 0.2), most=1), **HEAD_RATE},
    ),
    SWAD: Part(
        "averaging",
        "weight averaging; Cha 2021",
        "Averages where the validation loss is low.",
        details="That valley starts at the first checkpoint that the next two do not beat. It "
        "ends, and training stops, when six in a row exceed 1.3 times the loss of those three. "
        "Keep `train.eval_every` at a twentieth of the run or less.",
    ),
    AVERAGED: Part(
        "averaging",
        "weight averaging; Teterwak 2023",
        "Predicts with the running mean of the weights, from early in the run.",
        {"average_after_share": Hyperparameter(0.12, uniform(0.1, 0.5), most=1)},
    ),
    COMBAT: Part(
        "harmonizer",
        "harmonization of features; Johnson 2007",
        "Removes each site's shift and scale from each feature.",
        {"combat_strength": Hyperparameter(1.0, uniform(0.5, 1), most=1)},
        uses_new_site=True,
        details="It needs a frozen backbone or bags. Where site and class go together, it also "
        "erases biology.",
    ),
    T3A: Part(
        "adaptation",
        "adaptation at test time; Iwasawa 2021",
        "Classifies by prototypes, made from a domain's most confident samples.",
        {"t3a_supports": Hyperparameter(50, choice(5, 20, 50, 100))},
        uses_new_site=True,
    ),
}
