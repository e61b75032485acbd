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
from histodg.config import Settings
from histodg.deploy import fit
from histodg.deploy.prediction.command import predict
from histodg.embedding.embedder import choose_precision
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_runs
from histodg.runs.features import EmbeddingStats
from histodg.runs.record import Timings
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
    return choose_precision("auto", setup.world.device)


@contextmanager
def _apart(what: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"apart   {what}: {time.perf_counter() - started:.0f} s")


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
        "compiled and captured step"
    )


def _patches(setup: Setup, scale: int) -> int:
    return patches_for(
        scale * setup.size.checkpoints * setup.size.every, setup.size.batch, RELEASED
    )


def _make(setup: Setup, name: str, patches: int, loose: bool) -> Bench:
    folder, side = setup.folder, setup.size.large
    with _apart(f"making {patches:,} patches of {side} px"):
        files = folder / f"{name}-loose" if loose else None
        return Bench.make(folder / name, patches, side, setup.world, files)


def _made(setup: Setup, name: str) -> Bench:
    return Bench(Workspace.at(setup.folder / name), setup.world)


def make_for_short_runs(setup: Setup) -> None:
    bench = _make(setup, "short", _patches(setup, 1), loose=True)
    with _apart("normalizing them for Macenko, once for all runs"):
        macenko = ResolvedMethod.of("Macenko", _settings(setup, bench), bench.workspace)
        macenko.shards_of("demo", bench.workspace)


def make_for_a_whole_run(setup: Setup) -> None:
    _make(setup, "whole", _patches(setup, setup.size.scale), loose=False)


def make_for_embedding(setup: Setup) -> None:
    _make(setup, "many", setup.size.embedded, loose=True)


def _run(setup: Setup, bench: Bench, method: str, scale: int) -> tuple[float, Timings]:
    """Times a run with default settings, from building the network to the stored record."""
    size = setup.size
    every = scale * size.every
    schedule = {"steps": size.checkpoints * every, "eval_every": every}
    settings = bench.settings(method, size.backbone, size.batch, **schedule)
    started = time.perf_counter()
    timings = bench.train(settings).timings
    return time.perf_counter() - started, timings


def run(setup: Setup) -> None:
    size = setup.size
    ours, timings = _run(setup, _made(setup, "whole"), "ERM", size.scale)
    print(
        f"timed   Whole run, {size.scale * size.checkpoints * size.every:,} steps, "
        f"{_patches(setup, size.scale):,} patches of {size.large} px: {ours:.1f} s "
        f"({timings.training:.1f} training, {timings.evaluation:.1f} scoring), "
        f"{timings.waiting_for_data / ours:.1%} of it waiting for data"
    )
    workers = min(8, available_cores()) if setup.world.device.type == "cuda" else 0
    checkpoints = Baseline(size.plain_network, setup.world.device).run(
        setup.folder / "short-loose", size.large, size.checkpoints, size.every, size.batch, workers
    )
    peer = size.scale * Baseline.seconds(checkpoints, size.checkpoints, PEER_CHECKPOINTS)
    print(
        f"timed   The authors' recipe, from {PEER_CHECKPOINTS} checkpoints of a run 1/{size.scale} "
        f"as large: {peer:.0f} s. Ours is {peer / ours:.1f}× as fast"
    )


def stains(setup: Setup) -> None:
    few, bench = setup.few_patches(setup.size.large), _made(setup, "short")
    # A worker's first run also pays for cuDNN's choice of kernels.
    few.train(few.settings("ERM", setup.size.backbone, setup.size.batch, steps=4, eval_every=4))
    erm, _ = _run(setup, bench, "ERM", 1)
    for method in ("Macenko", "StainAug"):
        seconds, _ = _run(setup, bench, method, 1)
        print(f"timed   {method} run: {seconds:.1f} s, {seconds / erm:.2f}× ERM's {erm:.1f} s")


def _frozen(setup: Setup, bench: Bench) -> Settings:
    settings = bench.settings("ERM", setup.size.backbone, setup.size.batch, frozen=True, steps=4)
    return settings.changed({"sweep.draws": 1})


def _beside_the_bare_pass(setup: Setup, work: str, patches: int, seconds: float) -> None:
    size, count = setup.size, 8 * setup.size.batch
    bare = bare_forward(
        size.plain_network, count, size.large, setup.world.device, _precision(setup)
    )
    ours, peer = patches / seconds, count / _seconds_a_call(setup, {"bare": bare})["bare"]
    print(
        f"timed   {work} {patches:,} patches of {size.large} px, {size.backbone}: {ours:,.0f} a "
        f"second, {peer / ours:.2f}× the time of the bare forward pass"
    )


def embedding(setup: Setup) -> None:
    """Times the way from shards to features on the host."""
    bench = _made(setup, "many")
    settings = _frozen(setup, bench)
    spec = plan_runs(settings, bench.workspace)[0]
    features = Runner(settings, bench.workspace, setup.world).embed(spec, lambda line: None)
    stats = EmbeddingStats.total([EmbeddingStats.of(bench.workspace, part) for part in features])
    assert stats
    _beside_the_bare_pass(setup, "Embedding", sum(map(len, features.values())), stats.seconds)


def prediction(setup: Setup) -> None:
    """Times the way from a folder of files to their answers."""
    few = setup.few_patches(setup.size.large)
    model = fit("ERM", _frozen(setup, few), few.workspace)
    started = time.perf_counter()
    answers = predict(None, model, setup.folder / "many-loose").table
    _beside_the_bare_pass(setup, "Predicting", len(answers), time.perf_counter() - started)
