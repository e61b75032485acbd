"""benchmarks.gpu, rehearsed on the CPU. No time is judged."""

import sys

import pytest
from small import REPOSITORY

from benchmarks.gpu import ROWS

BROKEN_ROWS = """
import os, sys, time
from pathlib import Path
from benchmarks.gpu import REHEARSAL, run_together
folder = Path(sys.argv[1])
print(run_together({"hangs": lambda setup: time.sleep(600)}, folder, REHEARSAL, 0.1), flush=True)
rows = {"raises": lambda _: 1 / 0, "dies": lambda _: os._exit(9), "works": lambda _: print("done")}
print(run_together(rows, folder, REHEARSAL, 600))
"""


@pytest.mark.slow
def test_a_rehearsal_prints_every_row(shell):
    # test_distributed.py has the ranks, which are slow to start.
    rows = [word for name in ROWS if name != "ranks" for word in ("--only", name)]
    printed = shell(sys.executable, "-m", "benchmarks.gpu", "--rehearse", *rows, cwd=REPOSITORY)
    assert "FAILED" not in printed and "warning " not in printed
    assert "ok      a false declaration falls back" in printed
    assert "ok      a ViT by Probe and ERM" in printed and "ok      bags through" in printed
    peers = {"compiled and captured step": 2, "× as fast": 1, "× ERM's": 2, "bare forward pass": 2}
    assert {peer: printed.count(peer) for peer in peers} == peers


@pytest.mark.slow
def test_a_row_that_hangs_raises_or_dies_stops_no_other(shell, tmp_path):
    printed = shell(sys.executable, "-c", BROKEN_ROWS, tmp_path, cwd=REPOSITORY)
    assert "FAILED  hangs: stopped" in printed and "['raises', 'dies']" in printed
    assert "done" in printed.splitlines()
