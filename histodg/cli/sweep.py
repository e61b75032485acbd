"""`histodg sweep` and `histodg status`."""

import signal
from typing import Annotated, Any

from typer import Option

from histodg._util.options import declared_options
from histodg.cli.options import AsJson, print_json, with_options
from histodg.errors import UserError
from histodg.study import Study
from histodg.sweep.options import Slurm, SweepOptions


@with_options(SweepOptions, Slurm, without=("settings", "compare"))
def sweep(
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            "-S",
            metavar="NAME=VALUE",
            help="Change a setting, or compare values: NAME=a,b. Repeatable.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Runs at once. Default: what the machine allows; on Slurm, one an experiment.",
        ),
    ] = None,
    screen: Annotated[
        bool,
        Option(
            "--screen", help="Save runs by dropping the worse half of the methods after each round."
        ),
    ] = False,
    queue: Annotated[bool, Option("--queue", help="Run the experiments in DVC's queue.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan. Needs no data.")] = False,
    estimate: Annotated[
        bool,
        Option("--estimate", help="Print the plan with its time and disk, from a few timed steps."),
    ] = False,
    slurm: Annotated[
        bool, Option("--slurm", help="Submit a Slurm job for each experiment.")
    ] = False,
    **options: Any,
) -> None:
    """Train several methods, holding out each domain in turn.

    Each method on each dataset is one DVC experiment, with a run for each held-out domain, draw
    and trial. The options outrank params.yaml. What both leave null comes from the preset, or is
    chosen to suit the dataset.

    Only what is missing is trained. So the same command resumes after an interruption, and more
    methods or trials can be added later.
    """
    from histodg._util.yaml_text import parse_choices

    wanted = {name: v for name, v in options.items() if v is not None and v is not False}
    of_job = {name: wanted.pop(name) for name in declared_options(Slurm) if name in wanted}
    if of_job and not slurm:
        raise UserError(
            "--partition, --gpus, --time, --cpus, --memory, --nodes, --sbatch and --wait need "
            "--slurm. Locally, use --workers, -S train.processes=N and CUDA_VISIBLE_DEVICES."
        )
    choices = parse_choices(assignments or ())
    wanted["settings"] = {name: values[0] for name, values in choices.items() if len(values) == 1}
    wanted["compare"] = {name: values for name, values in choices.items() if len(values) > 1}
    if dry_run or estimate:
        print(Study.find().plan(estimate=estimate, workers=workers, screen=screen, **wanted))
        return
    pairs = (option.lstrip("-").partition("=") for option in of_job.get("options", ()))
    of_job["options"] = {name: value if equals else True for name, equals, value in pairs}
    # So that `kill` stops the workers as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcome = Study.find().sweep(
        workers=workers,
        screen=screen,
        queue=queue,
        slurm=Slurm(**of_job) if slurm else None,
        **wanted,
    )
    print(outcome.summary)


def status(
    every_sweep: Annotated[bool, Option("--all", help="Also the sweeps before the last.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show which runs are finished, running or failed.

    It also shows what each worker is doing, the time left, and the log of each failure.
    """
    found = Study.find().status(every_sweep=every_sweep)
    if as_json:
        print_json(found.to_dict())
    else:
        print(found)
