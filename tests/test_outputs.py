"""No command overwrites a file that it did not write."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from histodg._util import outputs
from histodg._util.files import atomic_directory, atomic_file
from histodg._util.outputs import output_lock, require_writable, write_output
from histodg.errors import UserError


def test_an_output_stays_plain_and_is_replaced_without_a_flag_even_after_a_move(tmp_path):
    write_output(tmp_path / "a" / "scores.csv", "a,b\n")
    shutil.move(tmp_path / "a", tmp_path / "b")
    write_output(tmp_path / "b" / "scores.csv", b"c,d\n")
    assert (tmp_path / "b" / "scores.csv").read_bytes() == b"c,d\n"


def test_a_foreign_or_edited_file_needs_force(tmp_path):
    foreign, edited, link = tmp_path / "a.geojson", tmp_path / "b.geojson", tmp_path / "c.png"
    write_output(edited, "ours")
    link.symlink_to("nowhere")
    for file in (foreign, edited):
        file.write_text("theirs")
    with pytest.raises(UserError, match=r"(?s)a.geojson has no.*b.geojson was changed.*c.png.*--f"):
        require_writable([tmp_path / "new.csv", foreign, edited, link])
    for file in (foreign, edited):
        with pytest.raises(UserError):
            write_output(file, "new")
        assert file.read_text() == "theirs"
        write_output(file, "new", force=True)
        write_output(file, "newer")


def test_force_does_not_replace_a_folder_or_write_below_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="is a folder"):
        require_writable([tmp_path], force=True)
    with pytest.raises(UserError, match="file is a file"):
        require_writable([tmp_path / "file" / "deep" / "a.csv"], force=True)


def test_a_failed_write_leaves_the_earlier_output_known(tmp_path, monkeypatch):
    write_output(tmp_path / "a.csv", "first")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(outputs, "write_bytes", lambda *_: 1 / 0)
        write_output(tmp_path / "a.csv", "second")
    write_output(tmp_path / "a.csv", "third")


def test_the_next_write_clears_what_a_killed_writer_left(tmp_path):
    killed = (
        "import os, sys, pathlib; from histodg._util.files import atomic_file\n"
        "with atomic_file(pathlib.Path(sys.argv[1])) as file: file.touch(); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / "first.csv"], check=False)
    assert list(tmp_path.glob(".*.partial"))
    write_output(tmp_path / "second.csv", "whole")
    assert not list(tmp_path.rglob("*.partial"))


def test_clearing_spares_a_living_writer(tmp_path):
    with atomic_file(tmp_path / "a.csv") as file, atomic_directory(tmp_path / "b") as folder:
        file.write_text("a")
        (folder / "c").write_text("c")
        require_writable([tmp_path / "a.csv"])
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.csv", "b", "c"]


def test_under_the_lock_only_one_of_two_writers_finds_the_place_free(tmp_path):
    def write_if_free(text):
        with output_lock(tmp_path / "model"):
            if free := not (tmp_path / "model").exists():
                time.sleep(0.02)
                write_output(tmp_path / "model", text)
        return free

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(write_if_free, "ab")) == [False, True]
