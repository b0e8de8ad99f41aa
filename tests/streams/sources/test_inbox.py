import json
import os
import subprocess
import sys
import time

import pytest

from tests.streams.visits import CLEAN, ROW, SCHEMA, as_csv
from wardmesh.streams.files import read_file
from wardmesh.streams.parsing.validation import check_rows
from wardmesh.streams.sources.inbox import NEWEST_FILES, WATCH_S, Inbox
from wardmesh.streams.sources.listing import FileState


@pytest.fixture
def inbox(tmp_path):
    return Inbox(tmp_path, settle_s=0)


def drop(inbox, name, content="x"):
    path = inbox.waiting / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    return path


def test_only_final_names_are_offered_oldest_first(inbox):
    for name in (".a.csv.Xy12", "a.csv.part", "A.TMP", "~$a.xlsx", "a.csv~", ".sync/a.csv"):
        drop(inbox, name)
    os.mkfifo(inbox.waiting / "pipe")
    (inbox.waiting / "link").symlink_to("nowhere")
    new, old = drop(inbox, "a.csv"), drop(inbox, "2024/z.csv")
    os.utime(old, (0, 0))
    assert inbox.ready() == [old, new]


def test_a_file_must_stay_unchanged_for_a_moment(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    inbox = Inbox(tmp_path, settle_s=5)
    path = drop(inbox, "a.csv")
    os.utime(path, (0, 0))  # As a copy that keeps its source's time.
    assert inbox.ready() == []
    now += 6
    path.write_text("more")
    assert inbox.ready() == []
    now += 6
    assert inbox.ready() == [path]


def test_a_paused_writer_keeps_its_file_back(inbox):
    path = drop(inbox, "a.csv")
    script = "import sys; f = open(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        assert inbox.ready() == []
    assert inbox.ready() == [path]


def test_a_file_replaced_while_it_was_read_stays_to_be_read_again(inbox):
    path = drop(inbox, "a.csv")
    inbox.ready()
    drop(inbox, "a.tmp", "newer").replace(path)
    inbox.ready()
    assert inbox.finish(path) is None
    assert inbox.ready() == [path]
    assert inbox.finish(path).read_text() == "newer"


@pytest.mark.parametrize("name", ["a.csv.gz", "é" * 125 + ".csv"], ids=["short", "long"])
def test_nothing_is_overwritten(inbox, name):
    for content in "123":
        inbox.finish(drop(inbox, name, content))
        inbox.quarantine(drop(inbox, name, content), f"reason {content}")
    assert sorted(path.read_text() for path in inbox.done.iterdir()) == ["1", "2", "3"]
    held = {path.read_text(): path for path in inbox.quarantined.iterdir()}
    assert [held[f"reason {n}\n"].name for n in "123"] == [f"{held[n].name}.reason.txt" for n in "123"]


def test_refused_rows_are_private_and_can_come_back_once_corrected(inbox):
    for stay in (11, 12):
        refused = check_rows([ROW | {"admitted": "yes!", "stay_id": stay}], SCHEMA, purpose="learn").refused
        path = inbox.quarantine_rows("../../feed", refused)
    assert (path.parent, path.stat().st_mode & 0o777) == (inbox.quarantined, 0o600)
    assert "the label 'admitted'" in json.loads(path.read_text().splitlines()[1])["#reason"]
    path.write_text(path.read_text().replace('"yes!"', "1"))
    assert as_csv(read_file(path, SCHEMA, purpose="learn")).splitlines()[:2] == CLEAN.splitlines()[:2]


def test_an_idle_inbox_seldom_looks_at_old_files_and_still_sees_one_grow(inbox, monkeypatch):
    for number in range(50):
        drop(inbox, f"{number:02}.csv")
    moved = [inbox.finish(path) for path in inbox.ready()]
    moved[0].write_text("xy")
    looked, at, now = [], FileState.at, time.monotonic()
    monkeypatch.setattr(FileState, "at", lambda path: looked.append(path) or at(path))
    assert inbox.ready() == [] and looked == moved[-NEWEST_FILES:]
    monkeypatch.setattr(time, "monotonic", lambda: now + WATCH_S)
    assert inbox.ready() == [inbox.waiting / moved[0].name]
