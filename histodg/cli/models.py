"""`histodg diagnose`, and the commands that make and use a model."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from histodg.cli.options import with_options
from histodg.sources.options import AddOptions
from histodg.study import Study

Force = Annotated[bool, Option("--force", help="Overwrite files that histodg did not write.")]
Replace = Annotated[bool, Option("--force", help="Replace a different model or file.")]
ModelFile = Annotated[Path, Argument(help="From `histodg fit`.")]
Labelled = Annotated[
    str,
    Argument(
        metavar="INPUT", help="Labelled cases, as `histodg add` takes them; one domain will do."
    ),
]
Mpp = Annotated[
    float | None, Option(metavar="UM", help="The µm/px of INPUT, if its files state none.")
]
PatchMpp = Annotated[
    float | None,
    Option(metavar="UM", help="The µm/px of the training patches, if the model lacks it."),
]
Resize = Annotated[
    bool,
    Option(
        "--resize",
        help="Take each patch of unknown scale to show as much tissue as a training patch.",
    ),
]

TABLE_OPTIONS = ("column", "files", "sheet")
"""The options of `add` that find the files of a table, with or without labels."""
READING_OPTIONS = (
    *("group_pattern", *TABLE_OPTIONS, "join", "join_sheet", "join_on", "skip_unmatched"),
    *("bits", "skip_unreadable", "skip_conflicts"),
    *("map", "outside", "min_tissue", "min_annotated", "max_per_slide", "slide_mpp", "origin"),
)
"""The options of `add` that a model does not decide."""


class Ensemble(StrEnum):
    draws = "draws"
    trials = "trials"


def diagnose(
    name: Annotated[list[str], Argument(help="A dataset, or one for each encoder's features.")],
    backbone: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="Take features from this network. Repeat it to compare several."
        ),
    ] = None,
    patches: Annotated[
        int, Option(min=10, metavar="N", help="Samples to take of each class and domain.")
    ] = 300,
    out: Annotated[Path | None, Option(metavar="DIR", help="For the plot and the JSON.")] = None,
    force: Force = False,
) -> None:
    """Measure how a dataset's domains differ.

    It tells differences in looks from those in class shares, and how well an encoder's features
    give away the site. Whether a difference costs accuracy takes a sweep.
    """
    from histodg.diagnosis.presentation import print_diagnosis

    diagnosis, files = Study.find().diagnose(
        name, backbone=backbone, patches=patches, out=out, force=force
    )
    print_diagnosis(diagnosis)
    print(f"Wrote {', '.join(map(str, files))}.")


def fit(
    method: Annotated[str, Argument(help="Such as StainAug, CORAL+Macenko or Robust.")],
    dataset: Annotated[
        str | None,
        Option("--dataset", "-d", metavar="NAME", help="The dataset. Default: the workspace's."),
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="Where to save the model.")] = Path(
        "model.safetensors"
    ),
    overrides: Annotated[
        list[str] | None,
        Option(
            "--set-param",
            "-S",
            metavar="NAME=VALUE",
            help="Change a setting of params.yaml for this fit. Repeatable.",
        ),
    ] = None,
    ensemble: Annotated[
        Ensemble | None, Option(help="Average several networks: every draw, or each trial's best.")
    ] = None,
    force: Replace = False,
) -> None:
    """Train one method on all domains, and save it as a model.

    The last line of a verdict gives this command with the settings that were compared. Robust
    brings its own backbone and schedule. The hyper-parameters and checkpoint that validate best
    are kept. The model is one file, and works without the workspace.
    """
    from histodg._util.yaml_text import parse_changes

    settings = parse_changes(overrides or [])
    if ensemble:
        settings["report.ensemble"] = ensemble.value
    card = Study.find().fit(method, dataset=dataset, settings=settings, out=out, force=force).card
    print(f"{card.summary()}\nWrote {out}.\n{card.notice}")


@with_options(AddOptions, (*TABLE_OPTIONS, "bits"))
def predict(
    model: ModelFile,
    source: Annotated[
        str,
        Argument(
            metavar="INPUT",
            help="Patches, slides or feature files, as `histodg add` takes them but without "
            "labels. One slide or feature file will do.",
        ),
    ],
    out: Annotated[
        Path | None,
        Option(help="For patches a CSV file, for slides a folder. Default: predictions."),
    ] = None,
    mpp: Mpp = None,
    patch_mpp: PatchMpp = None,
    resize: Resize = False,
    min_tissue: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="The share of a tile that must be tissue. Default: 0.5, or a slide-level "
            "model's own. Giving it makes ordinary images count as slides.",
        ),
    ] = None,
    slides: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The slides that feature files were made from, to place their maps for QuPath.",
        ),
    ] = None,
    force: Force = False,
    **reading: Any,
) -> None:
    """Score unlabelled patches, slides or feature files.

    Each slide gets a heat map, its tiles as CSV and as GeoJSON for QuPath, and a row in a summary.
    A broken slide does not stop the others, and the same command resumes. It warns if the input
    is unlike the training data. For research, not diagnosis.
    """
    from histodg.deploy.prediction import command
    from histodg.workspace.template import workspace_if_any

    print(
        command.predict(
            workspace_if_any(),
            model,
            source,
            out=out,
            default_in=Path(),
            mpp=mpp,
            patch_mpp=patch_mpp,
            min_tissue=min_tissue,
            resize=resize,
            slides=slides,
            force=force,
            **reading,
        )
    )


@with_options(AddOptions, READING_OPTIONS)
def evaluate(
    model: ModelFile,
    source: Labelled,
    out: Annotated[Path, Option(metavar="DIR", help="For the scores and the page.")] = Path(
        "evaluation"
    ),
    by: Annotated[
        Literal["sample", "group", "patient"],
        Option(help="Score each patch or slide, or each patient once."),
    ] = "sample",
    subgroup: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN", help="Also score each value of this column of the table. Repeatable."
        ),
    ] = None,
    mpp: Mpp = None,
    patch_mpp: PatchMpp = None,
    resize: Resize = False,
    force: Force = False,
    **reading: Any,
) -> None:
    """Score a model on labelled cases, as at a new site.

    It writes the scores with intervals, and a page with the calibration and the worst mistakes.
    The labels must be the model's classes, or mapped to them with --map. Give each case its patient
    as `group`, or there are no intervals.
    """
    from histodg.deploy.local import commands
    from histodg.workspace.template import workspace_if_any

    reading |= {"mpp": mpp, "patch_mpp": patch_mpp, "resize": resize}
    print(
        commands.evaluate(
            workspace_if_any(),
            model,
            source,
            out=out,
            by=by,
            subgroup=subgroup,
            force=force,
            **reading,
        )
    )


@with_options(AddOptions, READING_OPTIONS)
def calibrate(
    model: ModelFile,
    source: Labelled,
    out: Annotated[Path, Option(metavar="FILE", help="The new model.")],
    sensitivity: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="The least sensitivity on new patients, with 95% confidence. 0.9 takes 29 "
            "positive patients, and 0.95 takes 59. Default: the best balanced accuracy.",
        ),
    ] = None,
    mpp: Mpp = None,
    patch_mpp: PatchMpp = None,
    resize: Resize = False,
    force: Replace = False,
    **reading: Any,
) -> None:
    """Adjust a model's confidence and threshold to a new site.

    It needs labelled cases of at least five patients, and measures the gain by cross-validation
    over them. The result is a new model, and the first stays as it is. Calibration cannot make a
    model tell the classes apart any better.
    """
    from histodg.deploy.local import commands
    from histodg.workspace.template import workspace_if_any

    reading |= {"mpp": mpp, "patch_mpp": patch_mpp, "resize": resize}
    done = commands.calibrate(
        workspace_if_any(), model, source, out=out, sensitivity=sensitivity, force=force, **reading
    )
    print(f"{done}\nWrote {out}.")


def export(
    model: Annotated[Path, Argument(help="From `histodg fit` or `histodg calibrate`.")],
    to: Annotated[Literal["onnx", "wsinfer"], Option(case_sensitive=False, help="The format.")],
    out: Annotated[Path, Option(help="For onnx a file, for wsinfer a folder.")],
    patch_mpp: PatchMpp = None,
    force: Force = False,
) -> None:
    """Write a model for ONNX, or for WSInfer and QuPath.

    The export scores patches, and comes with a model card. It is compared with the model before it
    is written. Slide-level models, and those that normalize stain, cannot be exported. For
    research, not diagnosis.
    """
    from histodg.deploy.export.command import export
    from histodg.workspace.template import workspace_if_any

    print(export(workspace_if_any(), model, to=to, out=out, patch_mpp=patch_mpp, force=force))
