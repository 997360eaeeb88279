"""A save that goes wrong is an error on every rank, and the last good one still loads."""

import itertools
import os
import pickle
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import gradsync as gs
from tests.guard.common import assert_all_raise, caught
from tests.reference import refused
from tests.saving.common import assert_identical, net, on_meta, whole


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class Crash(BaseException):
    pass


@pytest.mark.parametrize("is_first", [True, False])
def test_a_crash_before_any_change_to_the_disk_leaves_the_old_save_or_the_new(tmp_path, is_first):
    path, seen = tmp_path / "run", set()
    for moment in itertools.count():
        shutil.rmtree(path, ignore_errors=True)
        if not is_first:
            gs.save(path, {"w": torch.zeros(3), "step": 0})
        calls = itertools.count()

        def crashing(name, calls=calls, moment=moment):
            def call(*args, original=getattr(os, name), **kwargs):  # noqa: B008
                if next(calls) >= moment:
                    raise Crash
                return original(*args, **kwargs)

            return call

        names = ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir")
        try:
            with mock.patch.multiple(os, **{name: crashing(name) for name in names}):
                gs.save(path, {"w": torch.ones(3), "step": 1})
            break
        except Crash:
            found = gs.load(path, None) if path.exists() else None
            assert found is None or found["w"].tolist() == [found["step"]] * 3
            seen.add(found and found["step"])
        gs.save(path, {"step": 2})
        assert [len(list(folder.iterdir())) for folder in (tmp_path, path)] == [1, 2]
    assert seen == {None if is_first else 0, 1}


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_in_the_middle(jobs, tmp_path, victim):
    def work(rank):
        gs.init(device="cpu")
        gs.save(tmp_path, gs.distribute(net(0)))
        if rank == victim:
            os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
        gs.save(tmp_path, gs.distribute(net(1)))

    endings = jobs(2, work)
    assert endings[victim].code == -signal.SIGKILL
    assert isinstance(endings[1 - victim].result, gs.RankLostError)
    assert_identical(whole(gs.load(tmp_path, net(2))), whole(net(0)))


def test_a_disk_that_is_full_for_one_rank(ranks, tmp_path):
    def work(world):
        gs.save(tmp_path, gs.distribute(net(0)))
        before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
        torch.distributed.barrier()
        if world.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        error = caught(gs.save, tmp_path, gs.distribute({"w": torch.ones(100_000)}))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_identical(whole(gs.load(tmp_path, net(1))), whole(net(0)))
        assert contents(tmp_path) == before
        return error

    assert_all_raise(ranks(2, work), gs.GradSyncError, "On rank 1", "File too large", "still whole")


def test_damaged_files_and_other_models_are_refused_before_anything_is_written(ranks, tmp_path):
    ranks(2, lambda world: gs.save(tmp_path / "good", gs.distribute(net(0))))
    for name, pattern in [("short", "*/1/*.distcp"), ("index", ".metadata"), ("lost", "*/1/*.distcp")]:
        [file] = shutil.copytree(tmp_path / "good", tmp_path / name).glob(pattern)
        file.unlink() if name == "lost" else os.truncate(file, file.stat().st_size - 9)
    gs.save(tmp_path / "other", net(2))

    def work(world):
        model, wider, changed = gs.distribute(net(1)), net(1, width=5), net(1)
        changed.extra = nn.Linear(1, 1)
        del changed.gain
        errors = [caught(gs.load, tmp_path / name, model) for name in ("short", "index", "lost", "absent")]
        errors += [caught(gs.load, tmp_path / "good", like) for like in (wider, changed, on_meta())]
        errors += [
            caught(gs.load, tmp_path / ["good", name][world.rank], model) for name in ("other", "absent")
        ]
        assert_identical(whole(model), whole(net(1)))
        assert torch.equal(changed.head.bias, net(1).head.bias)
        gs.load(tmp_path / "good", changed, strict=False)
        assert torch.equal(changed.head.bias, net(0).head.bias)
        gs.save(tmp_path / "index", gs.load(tmp_path / "good", model))
        assert_identical(whole(gs.load(tmp_path / "index", net(1))), whole(net(0)))
        return errors

    expected = [
        (gs.UsageError, "damaged", "bytes"),
        (gs.UsageError, ".metadata is damaged"),
        (gs.UsageError, "is missing"),
        (gs.UsageError, "found nothing"),
        (gs.UsageError, "int64[4] for 'order'", "int64[5]"),
        (gs.UsageError, "lacks 'extra.weight'", "has 'gain'", "strict=False"),
        (gs.UsageError, "meta device", "gs.distribute"),
        (gs.MismatchError, "another save on rank 1"),
        (gs.UsageError, "On rank 1", "found nothing"),
    ]
    for errors, words in zip(zip(*ranks(2, work), strict=True), expected, strict=True):
        assert_all_raise(errors, *words)


def test_what_cannot_be_saved_leaves_the_last_save(ranks, tmp_path):
    path = tmp_path / "run"

    def work(world):
        gs.save(path, {"step": 1})
        trees = [{"w": torch.ones(2) * world.rank}, {"step": world.rank}, gs.distribute(on_meta())]
        trees += [{"fn": lambda: 0}, {"error": KeyError()}, {"a.b": 1, "a": {"b": 2}}]
        errors = [caught(gs.save, path, tree) for tree in trees]
        errors.append(caught(gs.save, tmp_path / str(world.rank), {"step": 2}))
        assert gs.load(path, None) == {"step": 1}
        return errors

    expected = [
        (gs.ReplicaError, "'w'"),
        (gs.ReplicaError, "'step'"),
        (gs.UsageError, "nothing has filled"),
        (gs.UsageError, "cannot store 'fn'"),
        (gs.UsageError, "'error'", "KeyError", "add_safe_globals"),
        (gs.UsageError, "dotted path 'a.b'"),
        (gs.UsageError, "On rank 1", "file system that they share"),
    ]
    for errors, words in zip(zip(*ranks(2, work), strict=True), expected, strict=True):
        assert_all_raise(errors, *words)


def test_files_that_gs_save_did_not_write_stay(tmp_path):
    foreign = shutil.copytree(Path(__file__).parents[1] / "data/checkpoint_0.2", tmp_path / "foreign")
    gs.save(tmp_path, {"step": 1})
    [generation] = tmp_path.glob("gradsync-*")
    notes = [tmp_path / "notes.txt", tmp_path / "__0_0.distcp", generation / "0" / "notes.txt"]
    for file in notes:
        file.write_text("mine")
    before = contents(foreign)
    for step in (2, 3):
        gs.save(tmp_path, {"step": step})
    for path, words in [
        (foreign, "did not write"),
        (notes[0], "is a file"),
        ("s3://a/b", "Mount"),
        ("", "path"),
    ]:
        with refused(words):
            gs.save(path, {"step": 4})
    with refused("first argument", "a dict"):
        gs.save({"step": 4}, tmp_path)
    assert [file.read_text() for file in notes] == ["mine"] * 3
    assert contents(foreign) == before
    assert gs.load(tmp_path, {"step": 0}) == {"step": 3}


def test_no_code_from_a_file_is_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    torch.save({"step": MakesAFolder()}, tmp_path / "run.pt")
    for path in (tmp_path, tmp_path / "run.pt"):
        with refused("os.makedirs"):
            gs.load(path, None)
    assert not (tmp_path / "made").exists()
