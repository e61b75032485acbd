"""`histodg sweep` and `histodg status`."""

import signal
from typing import Annotated, Any

from typer import Option

from histodg.errors import UserError
from histodg.study import Study
from histodg.sweep.options import Slurm, SweepOptions


def _names(kind: str) -> Any:
    text = f"The {kind}s, with commas or repeated. Default: params.yaml's, or the preset's."
    return Option(f"--{kind}s", f"--{kind}", f"-{kind[0]}", metavar="NAMES", help=text)


def _count(text: str, least: int = 1) -> Any:
    return Option(min=least, metavar="N", help=text)


def sweep(
    datasets: Annotated[list[str] | None, _names("dataset")] = None,
    algorithms: Annotated[list[str] | None, _names("algorithm")] = None,
    preset: Annotated[
        str | None,
        Option(
            metavar="paper|frozen|slides|wilds",
            help="Ready settings. paper: the published benchmark. frozen: all methods on a frozen "
            "backbone, which needs no GPU. slides: for one label a slide. wilds: CAMELYON17 as "
            "WILDS splits it.",
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            "-S",
            metavar="NAME=VALUE",
            help="Change a setting, or compare values: NAME=a,b. Repeatable.",
        ),
    ] = None,
    draws: Annotated[
        int | None, _count("Sets of hyper-parameters to try. Default: sweep.draws.")
    ] = None,
    trials: Annotated[
        int | None, _count("Repeats, each with another split and seed. Default: sweep.trials.")
    ] = None,
    leave_one_domain_out: Annotated[
        bool,
        Option(
            "--leave-one-domain-out",
            help="Add the runs that `report --selection leave-one-domain-out` needs.",
        ),
    ] = False,
    workers: Annotated[
        int | None,
        _count("Runs at once. Default: what the machine allows; on Slurm, one an experiment."),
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
    partition: Annotated[str | None, Option(metavar="NAME", help="Slurm: the partition.")] = None,
    gpus: Annotated[
        int | None, _count("Slurm: GPUs a node, or 0 for none. Default: train.processes.", 0)
    ] = None,
    time: Annotated[
        str | None, Option(metavar="H:MM:SS", help="Slurm: a job's time limit. Default: 24:00:00.")
    ] = None,
    cpus: Annotated[int | None, _count("Slurm: cores a node. Default: 8 a GPU.")] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Slurm: memory a node, as in 64G.")
    ] = None,
    nodes: Annotated[int | None, _count("Slurm: nodes that each run spans.")] = None,
    sbatch: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Slurm: another sbatch option, as in account=lab."),
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Slurm: return when the jobs end.")] = False,
) -> None:
    """Train several methods, holding out each domain in turn.

    Each method on each dataset is one DVC experiment, with a run for each held-out domain, draw
    and trial. The options outrank params.yaml. What both leave null comes from the preset, or is
    chosen to suit the dataset.

    Only what is missing is trained. So the same command resumes after an interruption, and more
    methods or trials can be added later.
    """
    from histodg._util.yaml_text import parse_choices

    if not slurm and (
        wait or gpus is not None or any((partition, time, cpus, memory, nodes, sbatch))
    ):
        raise UserError(
            "--partition, --gpus, --time, --cpus, --memory, --nodes, --sbatch and --wait need "
            "--slurm. Locally, use --workers, -S train.processes=N and CUDA_VISIBLE_DEVICES."
        )
    choices = parse_choices(assignments or ())
    wanted = SweepOptions(
        datasets=datasets or (),
        algorithms=algorithms or (),
        preset=preset,
        settings={name: values[0] for name, values in choices.items() if len(values) == 1},
        compare={name: values for name, values in choices.items() if len(values) > 1},
        draws=draws,
        trials=trials,
        leave_one_domain_out=leave_one_domain_out,
    )
    if dry_run or estimate:
        print(Study.find().plan(estimate=estimate, workers=workers, screen=screen, **wanted))
        return
    pairs = (option.lstrip("-").partition("=") for option in sbatch or ())
    options = {name: value if equals else True for name, equals, value in pairs}
    job = Slurm(partition, gpus, time or Slurm.time, cpus, memory, nodes or 1, options, wait)
    # So that `kill` stops the workers as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcome = Study.find().sweep(
        workers=workers, screen=screen, queue=queue, slurm=job if slurm else None, **wanted
    )
    print(outcome.summary)


def status(
    every_sweep: Annotated[bool, Option("--all", help="Also the sweeps before the last.")] = False,
) -> None:
    """Show which runs are finished, running or failed.

    It also shows what each worker is doing, the time left, and the log of each failure.
    """
    print(Study.find().status(every_sweep=every_sweep))
