"""The timed rows of benchmarks.gpu, and their preparations. The patches are synthetic."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial

import torch

from benchmarks.baseline import Baseline, PlainStep, bare_forward
from benchmarks.bench_workspace import DOMAINS, Bench
from benchmarks.gpu_setup import Setup
from benchmarks.timing import take_turns
from benchmarks.training import RELEASED, patches_for
from histodg._util.parallel import available_cores
from histodg.algorithms.capture.whole_step import CapturedStep
from histodg.config import Settings, TrainSettings
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_runs
from histodg.runs.features import EmbeddingStats
from histodg.runs.record import Timings
from histodg.training.machine_use import MachineUse
from histodg.training.runner import Runner
from histodg.workspace import Workspace

PEER_CHECKPOINTS = 3
"""The authors' recipe would take minutes. All its intervals but the first do the same work."""


def _finish(setup: Setup) -> None:
    if setup.world.device.type == "cuda":
        torch.cuda.synchronize()


def _seconds_a_call(
    setup: Setup, contenders: Mapping[str, Callable[[int], object]]
) -> dict[str, float]:
    """The host runs ahead within a turn, as it does in training."""
    calls = setup.size.timed_steps

    def turn(work: Callable[[int], object], _: int) -> None:
        for number in range(calls):
            work(number)
        _finish(setup)

    turns = {name: partial(turn, work) for name, work in contenders.items()}
    return {name: seconds / calls for name, seconds in take_turns(turns, 5).items()}


def _precision(setup: Setup) -> torch.dtype:
    return MachineUse.of(TrainSettings(), setup.world.device, 1).precision


@contextmanager
def _apart(what: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"apart   {what}: {time.perf_counter() - started:.0f} s")


def _verdict(met: bool, target: str) -> str:
    return f"(target {target}: {'met' if met else 'MISSED'})"


def _settings(setup: Setup, bench: Bench, method: str = "ERM", **train: object) -> Settings:
    fast = {"compile": True, "capture": True, "augment_on": "device"}
    return bench.settings(method, setup.size.backbone, setup.size.batch, **fast, **train)


@contextmanager
def _our_step(setup: Setup, side: int) -> Iterator[Callable[[int], object]]:
    bench = setup.few_patches(side)
    trainer = bench.trainer(_settings(setup, bench, loader_workers=0))
    with closing(trainer.data):
        batches = list(trainer.data.batches(range(5)))
        for batch in batches:
            trainer.step(*batch)
        if not isinstance(trainer.learner.captured, CapturedStep):
            print("warning our step was not captured")
        yield lambda number: trainer.step(*batches[number % len(batches)])


def _plain_step(setup: Setup, side: int) -> Callable[[int], object]:
    network, count = setup.size.plain_network, (DOMAINS - 1) * setup.size.batch
    return PlainStep(network, count, side, setup.world.device, _precision(setup))


def compile_our_step(setup: Setup, large: bool) -> None:
    side = setup.side(large)
    with _apart(f"compiling our step at {side} px"), _our_step(setup, side):
        _finish(setup)


def compile_plain_step(setup: Setup, large: bool) -> None:
    with _apart(f"compiling the plain step at {setup.side(large)} px"):
        _plain_step(setup, setup.side(large))


def step(setup: Setup, large: bool) -> None:
    side, size = setup.side(large), setup.size
    with _our_step(setup, side) as our_step:
        contenders = {"ours": our_step, "plain": _plain_step(setup, side)}
        ours, plain = (1000 * s for s in _seconds_a_call(setup, contenders).values())
    print(
        f"timed   ERM step, {size.backbone}, {DOMAINS - 1} × {size.batch} patches of {side} px, "
        f"with augmentation: {ours:.1f} ms, {ours / plain:.2f}× the {plain:.1f} ms of a plain "
        f"compiled and captured step {_verdict(ours <= 1.3 * plain, '1.3×')}"
    )


def _patches(setup: Setup) -> int:
    return patches_for(setup.size.checkpoints * setup.size.every, setup.size.batch, RELEASED)


def make_patches(setup: Setup) -> None:
    folder, side = setup.folder, setup.size.large
    with _apart(f"making {_patches(setup):,} patches of {side} px"):
        bench = Bench.make(folder / "run", _patches(setup), side, setup.world, folder / "loose")
    with _apart("normalizing them for Macenko, once for all runs"):
        macenko = ResolvedMethod.of("Macenko", _settings(setup, bench), bench.workspace)
        macenko.shards_of("demo", bench.workspace)


def _many_patches(setup: Setup) -> Bench:
    return Bench(Workspace.at(setup.folder / "run"), setup.world)


def _warm_up(setup: Setup, *methods: str) -> None:
    """Short runs, which leave this process all that a worker's first run leaves its second."""
    bench = setup.few_patches(setup.size.large)
    for method in methods:
        bench.train(_settings(setup, bench, method, steps=4, eval_every=4))


def compile_our_runs(setup: Setup) -> None:
    with _apart(f"compiling our step, augmentation and scoring at {setup.size.large} px"):
        _warm_up(setup, "ERM", "StainAug")


def _whole_run(setup: Setup, method: str) -> tuple[float, Timings]:
    """From building the network, with no patch decoded yet, to the stored record."""
    bench, size = _many_patches(setup), setup.size
    steps = size.checkpoints * size.every
    settings = _settings(setup, bench, method, steps=steps, eval_every=size.every)
    started = time.perf_counter()
    timings = bench.train(settings).timings
    return time.perf_counter() - started, timings


def run(setup: Setup) -> None:
    size = setup.size
    _warm_up(setup, "ERM")
    ours, timings = _whole_run(setup, "ERM")
    waiting = timings.waiting_for_data / ours
    print(
        f"timed   Whole run, {size.checkpoints * size.every} steps, {_patches(setup):,} patches of "
        f"{size.large} px: {ours:.1f} s ({timings.training:.1f} training, "
        f"{timings.evaluation:.1f} scoring), {waiting:.1%} of it waiting for data "
        f"{_verdict(waiting < 0.05, 'under 5%')}"
    )
    workers = min(8, available_cores()) if setup.world.device.type == "cuda" else 0
    checkpoints = Baseline(size.plain_network, setup.world.device).run(
        setup.folder / "loose", size.large, size.checkpoints, size.every, size.batch, workers
    )
    peer = Baseline.seconds(checkpoints, size.checkpoints, PEER_CHECKPOINTS)
    print(
        f"timed   The authors' recipe, from its first {PEER_CHECKPOINTS} checkpoints: "
        f"{peer:.0f} s. Ours is {peer / ours:.1f}× as fast {_verdict(peer >= 10 * ours, '10×')}"
    )


def stains(setup: Setup) -> None:
    _warm_up(setup, "ERM", "StainAug")
    erm, _ = _whole_run(setup, "ERM")
    for method in ("Macenko", "StainAug"):
        seconds, _ = _whole_run(setup, method)
        print(
            f"timed   {method} run: {seconds:.1f} s, {seconds / erm:.2f}× ERM's {erm:.1f} s "
            f"{_verdict(seconds <= 1.15 * erm, '1.15×')}"
        )


def _embed(setup: Setup, bench: Bench) -> tuple[int, float]:
    """How many patches there are, and the seconds from their shards to features on the host."""
    settings = bench.settings("ERM", setup.size.backbone, setup.size.batch, frozen=True)
    spec = plan_runs(settings, bench.workspace)[0]
    features = Runner(settings, bench.workspace, setup.world).embed(spec, lambda line: None)
    makings = [EmbeddingStats.of(bench.workspace, part) for part in features]
    return sum(map(len, features.values())), sum(m.seconds for m in makings if m)


def embedding(setup: Setup) -> None:
    size, device, count = setup.size, setup.world.device, 8 * setup.size.batch
    _embed(setup, setup.few_patches(size.large))
    patches, seconds = _embed(setup, _many_patches(setup))
    bare = bare_forward(size.plain_network, count, size.large, device, _precision(setup))
    ours, peer = patches / seconds, count / _seconds_a_call(setup, {"bare": bare})["bare"]
    print(
        f"timed   Embedding {patches:,} patches of {size.large} px, {size.backbone}: {ours:,.0f} a "
        f"second, {peer / ours:.2f}× the time of the bare forward pass "
        f"{_verdict(peer <= 1.2 * ours, '1.2×')}"
    )
