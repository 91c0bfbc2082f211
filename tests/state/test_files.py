"""No copy and no added worker changes a file, and what is no effect costs no worker."""

import contextlib
import gc
import logging
import multiprocessing
import os
import secrets
import shutil
import sqlite3
import subprocess
import tempfile
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import loadtune
from loadtune import Config
from loadtune.pipeline.source import Source
from loadtune.probe.arguments import read_data
from loadtune.probe.check import check
from loadtune.state.files import seccomp
from loadtune.state.files.guard import FileGuard, WriteStopped
from loadtune.state.sandbox import Sandbox
from tests.helpers import WRITES, codes, found, needs_arbiter, result_for, screen, tune, twin
from tests.probe.helpers import tune_trying
from tests.samples import Numbers, Reads, Yields


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in sorted(folder.rglob("*"))}


def written_then_moved(folder):
    descriptor, name = tempfile.mkstemp(dir=folder)
    os.close(descriptor)
    os.replace(name, folder / "new")


def swallowed(folder):
    with contextlib.suppress(BaseException):
        (folder / "kept").write_text("")


def inserted(folder):
    with contextlib.closing(sqlite3.connect(folder / "table.db")) as database, database:
        database.execute("pragma journal_mode = off")
        database.execute("insert into t values (1)")


def named_afterwards(folder):
    nameless = os.open(folder, os.O_TMPFILE | os.O_WRONLY)
    os.link(f"/proc/self/fd/{nameless}", folder / "new", src_dir_fd=nameless)


IN_PYTHON = {
    "touch": lambda folder: os.utime(folder / "inner" / "file"),
    "overwrite": lambda folder: (folder / "kept").write_text("other"),
    "append": lambda folder: open(folder / "kept", "a").close(),
    "create": lambda folder: np.zeros(1).tofile(folder / "new"),
    "lock file": lambda folder: open(folder / "lock", "x").close(),
    "delete": lambda folder: os.remove(folder / "kept"),
    "rename": lambda folder: os.rename(folder / "kept", folder / "new"),
    "truncate": lambda folder: os.truncate(folder / "kept", 0),
    "folder": lambda folder: os.makedirs(folder / "new"),
    "tree": lambda folder: shutil.rmtree(folder / "inner"),
    "memory map": lambda folder: np.memmap(folder / "kept", mode="r+").fill(0),
    "torch.save": lambda folder: torch.save(torch.ones(1), str(folder / "kept")),
    "moved into place": written_then_moved,
    "swallowed": swallowed,
}
IN_C = {
    "shell": lambda folder: os.system(f"echo other > {folder}/kept"),
    "command": lambda folder: subprocess.run(["rm", "kept"], cwd=folder),
    "sqlite": inserted,
    "named afterwards": named_afterwards,
}


def under_a_name(name, folder):
    path = folder / f"clip-{name}.raw"
    path.write_text("7")
    value = int(path.read_text())
    path.unlink()
    return value


def through_tempfile(folder):
    with tempfile.NamedTemporaryFile(dir=folder) as file, tempfile.TemporaryFile() as other:
        return file.write(b"1234") + other.write(b"123")


def in_a_folder_of_its_own(folder):
    with tempfile.TemporaryDirectory(dir=folder) as own:
        os.makedirs(f"{own}/a/b")
        return Path(own, "a", "tmp.wav").write_text("1234567")


def selected(folder):
    with contextlib.closing(sqlite3.connect(folder / "table.db")) as database:
        return database.execute("select x from t").fetchone()[0]


def converted_by_a_command(folder):
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        subprocess.run(f"echo 7 > {file.name} 2> /dev/null", shell=True, check=True)
        return int(Path(file.name).read_text())


NO_EFFECT = {
    "uuid": lambda folder: under_a_name(uuid.uuid4().hex[:8], folder),
    "token": lambda folder: under_a_name(secrets.token_hex(4), folder),
    "pid": lambda folder: under_a_name(os.getpid(), folder),
    "tempfile": through_tempfile,
    "own folder": in_a_folder_of_its_own,
    "folder that exists": lambda folder: os.makedirs(folder / "inner", exist_ok=True) or 7,
    "null device": lambda folder: Path(os.devnull).write_text("1234567"),
    "sqlite": selected,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "kept").write_text("kept")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "file").touch()
    with contextlib.closing(sqlite3.connect(tmp_path / "table.db")) as database, database:
        database.execute("create table t as select 7 as x")
    return tmp_path


@pytest.fixture(
    params=[
        pytest.param("arbitrated", marks=[pytest.mark.fork, needs_arbiter]),
        pytest.param("audited", marks=pytest.mark.fork),
        "in process",
    ]
)
def run_on_copy(request, monkeypatch):
    if request.param != "arbitrated":
        monkeypatch.setattr(seccomp, "is_available", lambda: False)
    sandbox = Sandbox(Source.of(DataLoader(Numbers())), forks=request.param != "in process")
    return lambda work: sandbox.run(lambda source: work())


@pytest.mark.parametrize("how", IN_PYTHON)
def test_a_copy_is_stopped_before_it_changes_a_file(how, folder, run_on_copy):
    before = contents(folder)
    with pytest.raises(WriteStopped, match=str(folder.name)):
        run_on_copy(lambda: IN_PYTHON[how](folder))
    assert contents(folder) == before


@pytest.mark.parametrize("how", NO_EFFECT)
def test_what_a_copy_makes_for_itself_is_no_effect(how, folder, run_on_copy):
    before = contents(folder)
    if how == "pid" and run_on_copy(os.getpid) == os.getpid():
        pytest.skip("in this process, that is the name that the user's own reading takes")
    assert run_on_copy(lambda: NO_EFFECT[how](folder)) == 7
    assert contents(folder) == before


def test_a_command_is_followed_or_else_not_run(folder, run_on_copy):
    if seccomp.is_available():
        assert run_on_copy(lambda: converted_by_a_command(folder)) == 7
    else:
        with pytest.raises(WriteStopped, match="run a command"):
            run_on_copy(lambda: converted_by_a_command(folder))


@needs_arbiter
@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("how", IN_C)
def test_c_libraries_and_commands_are_stopped_before_they_change_a_file(how, context, folder):
    before = contents(folder)
    verdict = screen(Reads(lambda index: IN_C[how](folder) or 0), context)
    assert verdict.stop.code == "writes-files" and str(folder) in verdict.stop.message
    assert contents(folder) == before


@needs_arbiter
@pytest.mark.fork
def test_a_file_that_is_open_already_is_guarded_unless_it_is_a_log(folder):
    with open(folder / "kept", "r+b", buffering=0) as scratch, open(folder / "log", "a") as log:
        verdict = screen(Reads(lambda index: scratch.seek(0) + scratch.write(b"x")))
        assert "kept" in verdict.stop.message and (folder / "kept").read_text() == "kept"
        verdict = screen(Reads(lambda index: print(index, file=log, flush=True) or index))
        assert verdict.stop is None and verdict.hazards == []


@needs_arbiter
@pytest.mark.fork
def test_a_copy_that_is_ended_leaves_no_temporary_file(folder):
    before = contents(folder)
    sandbox = Sandbox(Source.of(DataLoader(Numbers())), forks=True)
    assert sandbox.run(lambda source: tempfile.mkdtemp(dir=folder)).startswith(str(folder))
    assert contents(folder) == before


@needs_arbiter
def test_a_guard_closes_after_the_collector_has_closed_its_pipe():
    guard = FileGuard(is_on=True, deletes_made=True)
    arbiter = guard._arbiter
    arbiter.stdin.close()
    guard.close()
    assert arbiter.returncode == 0


@pytest.mark.fork
def test_a_copy_changes_nothing_that_another_process_keeps():
    with multiprocessing.Manager() as manager:
        notes = manager.dict()
        count = multiprocessing.Value("i", 0)

        def counted(index):
            count.value += 1
            return index

        assert "notes" in screen(Reads(lambda index: notes.setdefault(index, 0))).stop.message
        assert screen(Reads(counted)).hazards and count.value == 0 and len(notes) == 0


class Unpacked(Numbers):
    def __init__(self, folder):
        super().__init__(16)
        self.folder = folder

    def __del__(self):
        shutil.rmtree(self.folder, ignore_errors=True)


@pytest.mark.parametrize(
    ("configs", "arguments"),
    [([Config(threads=2)], {"allow": "threads"}), ([], {"multiprocessing_context": "spawn"})],
    ids=["threads", "spawn"],
)
def test_no_copy_is_finalized_even_where_it_may_write(configs, arguments, folder):
    dataset = Unpacked(folder / "inner")
    tune_trying(dataset, *configs, ignore=WRITES, **arguments)
    assert (folder / "inner" / "file").exists()


@needs_arbiter
def test_a_write_through_a_librarys_own_map_is_stopped_too(tmp_path):
    lmdb = pytest.importorskip("lmdb")

    def read(index):
        with database.begin(write=True) as transaction:
            return transaction.put(b"last", bytes([index]))

    with lmdb.open(str(tmp_path), writemap=True) as database:
        assert "data.mdb" in found(tune(Reads(read)), "writes-files").message
        assert database.stat()["entries"] == 0


def test_the_users_own_garbage_is_finalized_beside_a_copy(folder, no_collector):
    garbage = Unpacked(folder / "inner")
    garbage.itself = garbage
    del garbage
    Sandbox(Source.of(DataLoader(Numbers())), forks=False).run(lambda _: gc.collect())
    assert not (folder / "inner").exists()


def test_a_spawned_workers_copy_is_not_finalized(folder):
    dataset = Unpacked(folder / "inner")
    loader = twin(dataset, Config(num_workers=1), ignore=WRITES)
    loader._loadtune_context = "spawn"
    assert len(list(loader)) == 4 and (folder / "inner" / "file").exists()


def test_the_users_settings_stand_and_the_finding_says_how_to_overrule_it(folder):
    dataset = Reads(lambda index: (folder / "kept").write_text("other"))
    result = tune(dataset, num_workers=3)
    assert result.config == result.baseline and (folder / "kept").read_text() == "kept"
    cause = found(result, "writes-files")
    assert str(folder / "kept") in cause.message and 'ignore=("writes-files",)' in cause.advice
    data = read_data(DataLoader(dataset, num_workers=2), {})
    assert check(data, (), 60).safe is None and (folder / "kept").read_text() == "kept"
    assert screen(dataset, ignore=WRITES).stop is None and (folder / "kept").read_text() == "other"


@pytest.mark.fork
@pytest.mark.parametrize("where", ["a trial", "a whole epoch", "the sampler"])
def test_a_write_that_only_a_later_copy_meets_ends_the_tuning(where, folder):
    def read(index):
        info = get_worker_info()
        if index == 600 or (where == "a trial" and info and info.num_workers != 2):
            os.remove(folder / "kept")
        return index

    class Cursor:
        def __iter__(self):
            (folder / "kept").write_text("other")
            return iter(range(64))

    result = {
        "a trial": lambda: tune_trying(Reads(read, length=400), num_workers=3),
        "a whole epoch": lambda: tune(Yields(lambda: map(read, range(700)))),
        "the sampler": lambda: tune(Numbers(), sampler=Cursor()),
    }[where]()
    assert result.config == result.baseline and result.speedup is None
    assert "writes-files" in codes(result) and (folder / "kept").read_text() == "kept"


@pytest.mark.fork
@pytest.mark.parametrize("own_workers", [0, 1])
@pytest.mark.parametrize("is_iterable", [False, True])
def test_a_rare_write_is_left_to_the_users_own_settings(is_iterable, own_workers, folder):
    def read(index):
        if index == 21:
            with open(folder / "kept", "a") as file:
                info = get_worker_info()
                file.write(f" by {info.num_workers if info else 0}")
        return index

    def share():
        info = get_worker_info()
        return map(read, range(info.id, 40, info.num_workers) if info else range(40))

    dataset = Yields(share) if is_iterable else Reads(read, length=40)
    result = result_for(dataset, Config(num_workers=2), Config(num_workers=own_workers))
    loader = result.apply(DataLoader(dataset, 4, num_workers=own_workers))
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(40))
    assert (folder / "kept").read_text() == f"kept by {own_workers}"
    assert "kept" in found(loader.result, "writes-files").message


@pytest.mark.fork
@pytest.mark.parametrize("how", NO_EFFECT)
def test_added_workers_keep_to_their_own_files(how, folder):
    loader = twin(Reads(lambda index: (NO_EFFECT[how](folder), bool(get_worker_info())), length=16))
    assert [(int(a.sum()), bool(b.all())) for a, b in loader] == [(28, True)] * 4


@pytest.mark.fork
def test_each_line_of_an_open_log_is_written_once(folder):
    logger = logging.Logger("reads")
    logger.addHandler(handler := logging.FileHandler(folder / "logged"))
    with open(folder / "log", "w") as log, contextlib.closing(handler):
        log.write("start\n")
        loader = twin(Reads(lambda i: logger.error(i) or log.write(f"{i}\n"), length=16))
        assert len(list(loader)) == 4 and codes(loader.result) == []
    lines = sorted(map(str, range(16)))
    assert sorted((folder / "log").read_text().split()) == [*lines, "start"]
    assert sorted((folder / "logged").read_text().split()) == lines


@needs_arbiter
@pytest.mark.fork
def test_a_killed_arbiter_loses_nothing_and_none_outlives_its_workers():
    def arbiters():
        children = psutil.Process().children()
        return [c for c in children if c.status() != "zombie" and "-S" in c.cmdline()]

    batches = iter(loader := twin(Reads(lambda index: torch.tensor(index), length=64)))
    seen = [next(batches)]
    (arbiter,) = arbiters()
    arbiter.kill()
    assert torch.cat([*seen, *batches]).tolist() == list(range(64))
    assert "fell-back" in codes(loader.result)
    assert len(list(loader)) == 16 and arbiters() == []


def test_workers_that_the_user_asked_for_may_write(folder):
    dataset = Reads(lambda index: (folder / str(index)).write_text(""), length=4)
    assert len(list(loadtune.DataLoader(dataset, config=Config(num_workers=2)))) == 4
    assert (folder / "3").exists()
