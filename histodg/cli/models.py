"""`histodg diagnose`, and the commands that make and use a model."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from histodg.cli.options import AsJson, print_json, with_options
from histodg.deploy.local.options import CalibrateOptions, EvaluateOptions
from histodg.deploy.prediction.options import ExportOptions, PredictOptions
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
    method: Annotated[str, Argument(help="Such as Probe, CORAL+Macenko, Robust or Blend.")],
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
    are kept. Blend averages the swept methods that hold up at held-out sites, trains them on all
    samples, and calibrates them for a new site. The model is one file, and works without the
    workspace.
    """
    from histodg._util.yaml_text import parse_changes

    settings = parse_changes(overrides or [])
    if ensemble:
        settings["report.ensemble"] = ensemble.value
    card = Study.find().fit(method, dataset=dataset, settings=settings, out=out, force=force).card
    print(f"{card.summary()}\nWrote {out}.\n{card.notice}")


@with_options(PredictOptions)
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
    force: Force = False,
    **options: Any,
) -> None:
    """Score unlabelled patches, slides or feature files.

    Each slide gets a heat map, its tiles as CSV and as GeoJSON for QuPath, and a row in a summary.
    A broken slide does not stop the others, and the same command resumes. It warns if the input
    is unlike the training data. For research, not diagnosis.
    """
    from histodg.deploy.prediction import command
    from histodg.workspace.template import workspace_if_any

    workspace = workspace_if_any()
    print(
        command.predict(
            workspace, model, source, out=out, force=force, default_in=Path(), **options
        )
    )


@with_options(EvaluateOptions)
def evaluate(
    model: ModelFile,
    source: Labelled,
    out: Annotated[Path, Option(metavar="DIR", help="For the scores and the page.")] = Path(
        "evaluation"
    ),
    as_json: AsJson = False,
    force: Force = False,
    **options: Any,
) -> None:
    """Score a model on labelled cases, as at a new site.

    It writes the scores with intervals, and a page with the calibration and the worst mistakes.
    The labels must be the model's classes, or mapped to them with --map. Give each case its patient
    as `group`, or there are no intervals.
    """
    from histodg.deploy.local import commands
    from histodg.workspace.template import workspace_if_any

    found = commands.evaluate(workspace_if_any(), model, source, out=out, force=force, **options)
    if as_json:
        print_json(found.to_dict())
    else:
        print(found)


@with_options(CalibrateOptions)
def calibrate(
    model: ModelFile,
    source: Labelled,
    out: Annotated[Path, Option(metavar="FILE", help="The new model.")],
    force: Replace = False,
    **options: Any,
) -> None:
    """Adjust a model's confidence and threshold to a new site.

    It needs labelled cases of at least five patients, and measures the gain by cross-validation
    over them. The result is a new model, and the first stays as it is. Calibration cannot make a
    model tell the classes apart any better.
    """
    from histodg.deploy.local import commands
    from histodg.workspace.template import workspace_if_any

    done = commands.calibrate(workspace_if_any(), model, source, out=out, force=force, **options)
    print(f"{done}\nWrote {out}.")


@with_options(ExportOptions)
def export(
    model: Annotated[Path, Argument(help="From `histodg fit` or `histodg calibrate`.")],
    to: Annotated[Literal["onnx", "wsinfer"], Option(case_sensitive=False, help="The format.")],
    out: Annotated[Path, Option(help="For onnx a file, for wsinfer a folder.")],
    force: Force = False,
    **options: Any,
) -> None:
    """Write a model for ONNX, or for WSInfer and QuPath.

    The export scores patches, and comes with a model card. It is compared with the model before it
    is written. Slide-level models, and those that normalize stain, cannot be exported. For
    research, not diagnosis.
    """
    from histodg.deploy.export.command import export
    from histodg.workspace.template import workspace_if_any

    print(export(workspace_if_any(), model, to=to, out=out, force=force, **options))
