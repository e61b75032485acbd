"""What a running sweep and `histodg status` show of the workers."""

import io
import subprocess
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console
from small import settings_with
from sweep_support import wait_for

from histodg._util.progress import progress, show_validation
from histodg.planning.specs import plan_runs
from histodg.sweep.board import Board, _live_table, seconds_left, worker_lines
from histodg.sweep.executor import train_runs
from histodg.sweep.heartbeat import Heartbeat, HeartbeatWriter, read_heartbeats
from histodg.sweep.status import read_status
from histodg.sweep.work_list import WorkList
from histodg.training.loop import Trainer

WORKER = """
import sys
from pathlib import Path
from histodg._util.progress import progress, show_validation
from histodg.sweep.heartbeat import HeartbeatWriter
from histodg.workspace import Workspace
heart = HeartbeatWriter(Workspace.open(Path(sys.argv[1])), "3", logs=False)
with heart.beating(), heart.at_work("d/ERM/a", "k", "auroc"), progress("d/ERM/a", 500) as advance:
    advance(100)
    show_validation({"auroc": 0.912}.get)
    input()
"""


def beat(**changes):
    fields = {"worker": "node:7 GPU 1", "run": "mine/CORAL+StainAug/graz-draw0-trial0", "key": "k"}
    return Heartbeat(**fields | {"done": 1000, "total": 5000, "speed": 40} | changes)


def test_speed_counts_from_where_a_run_resumed_and_forgets_a_slow_start(packed, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    heart = HeartbeatWriter(packed, "", logs=False)
    with heart.at_work("run", "k", "f1"):
        assert worker_lines([heart.heartbeat()], 1)[0].endswith("run: preparing")
        with progress("run", 5000, done=1000) as advance:
            clock[0] = 100
            advance(50)
            assert heart.heartbeat().speed == 0.5
            for _ in range(70):
                clock[0] += 1
                advance(10)
                last = heart.heartbeat()
            show_validation({"f1": 0.8}.get)
            assert (last.speed, last.seconds_left, heart.heartbeat().score) == (10, 325, 0.8)
    assert heart.heartbeat() is None


def test_the_time_left_shares_the_waiting_runs_among_the_workers():
    assert seconds_left([beat(), beat(done=3000)], runs_left=6) == (100 + 50 + 4 * 125) / 2
    assert seconds_left([beat(), beat(done=3000)], runs_left=2) == 100
    assert seconds_left([beat(seconds_a_run=10)], runs_left=3) == 120
    assert seconds_left([beat(task="Embedding graz")], runs_left=3) is None


def test_a_sweep_of_many_runs_prints_few_lines(packed, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    board = Board(WorkList(workspace=packed, jobs=[]), runs_left=100)
    for run in range(1, 101):
        clock[0] += 5
        board.say_progress(str(run), last=run == 100)
    assert capsys.readouterr().err.split() == ["6", "18", "42", "90", "100"]


def test_a_log_gets_a_line_a_worker_and_a_narrow_terminal_whole_numbers():
    beats = [beat(score=0.831), beat(task="Embedding [graz]", speed=1234.5)]
    assert worker_lines(beats, 2) == [
        "mine/CORAL+StainAug/graz-draw0-trial0: 1,000/5,000, 40 steps/s, "
        "validation F1 83.1, 0:01:40 left",
        "Embedding [graz]: 1,000/5,000, 1,234/s, 0:00:03 left",
        "2 runs left: about 0:01:52 for 2 workers.",
    ]
    console = Console(file=io.StringIO(), width=80)
    console.print(_live_table(beats, 2))
    for whole in ("1,000/5,000", "40 steps/s", "F1 83.1", "0:01:40", "[graz]"):
        assert whole in console.file.getvalue()


@pytest.mark.slow
def test_status_shows_another_process_until_it_is_killed(workspace):
    command = [sys.executable, "-c", WORKER, workspace.root]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as worker:
        try:
            wait_for(lambda: read_heartbeats(workspace), "a heartbeat", 120)
            shown = str(read_status(workspace))
        finally:
            worker.kill()
    for fact in (f":{worker.pid} GPU 3", "d/ERM/a", "100/500", "steps/s", "AUROC 91.2"):
        assert fact in shown
    assert "d/ERM/a" not in str(read_status(workspace))
    assert not list((workspace.local / "workers").iterdir())


def test_runs_between_two_beats_write_nothing(packed, monkeypatch):
    monkeypatch.setattr("histodg.sweep.heartbeat.BEAT_SECONDS", 3600)
    monkeypatch.setattr(Heartbeat, "write", lambda beat, path: written.append(path))
    heart, written = HeartbeatWriter(packed, "", logs=False), []
    with heart.beating():
        for run in "abc":
            with heart.at_work(run, run, "f1"), progress(run, 5) as advance:
                advance(5)
    assert not written and not list((packed.local / "workers").iterdir())


def test_a_worker_stays_in_view_between_two_runs_but_not_while_it_waits(packed):
    heart, shown = HeartbeatWriter(packed, "", logs=False), []
    beats = [beat(), None, beat(), None, None]
    heart.heartbeat = lambda: beats.pop(0)

    def wait(seconds):
        shown.append(len(read_heartbeats(packed)))
        return not beats

    heart._beat(SimpleNamespace(wait=wait))
    assert shown == [0, 1, 1, 1, 1, 0]


@pytest.mark.slow
def test_a_training_run_is_logged_with_its_latest_score(packed, monkeypatch):
    monkeypatch.setattr("histodg.sweep.heartbeat.BEAT_SECONDS", 0.02)
    monkeypatch.setattr("histodg._util.progress.LOG_EVERY_SECONDS", 0.02)
    monkeypatch.setattr("histodg.sweep.board.say", (said := []).append)
    validate, scores = Trainer._validate, []

    def pausing(trainer, step, losses):
        checkpoint = validate(trainer, step, losses)
        scores.append(f"validation F1 {100 * checkpoint.mean_validation('f1'):.1f}")
        wait_for(lambda: any(f"{step}/6" in t and scores[-1] in t for t in said), "its line", 60)
        return checkpoint

    monkeypatch.setattr(Trainer, "_validate", pausing)
    settings = settings_with()
    train_runs(plan_runs(settings, packed)[:1], settings, packed)
    assert len(scores) == 3 and any("1 run left: about" in text for text in said)
    assert read_heartbeats(packed) == []
