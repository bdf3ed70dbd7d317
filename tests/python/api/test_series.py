"""Series, remove() and standing()."""

import shutil

import pytest
import torch

import torchcairn as tc
from command import lines, report
from helpers import flip_data_bit
from ranks import run_ranks


def save(path, **options):
    tc.save(path, {"x": torch.zeros(9), "y": torch.zeros(9)}, local=True, **options)
    return path


def crashed(path):
    (file,) = save(path).glob("*.safetensors")
    (path / "manifest.pb").rename(path / f"{file.name[:20]}.pending")
    return path


def foreign(path, *names):
    path.mkdir(parents=True)
    for name in names:
        (path / name).touch()
    return path


def names(directory):
    return sorted(it.name for it in directory.iterdir())


def series(directory):
    return tc.Series(directory, "ck-", marker="done")


def test_standing(tmp_path):
    lost = save(tmp_path / "lost", assets={"done": b""}, expose_assets=True)
    (lost / "manifest.pb").unlink()
    for path, expected in {
        tmp_path / "nothing": "absent",
        save(tmp_path / "ours"): "committed",
        foreign(tmp_path / "theirs", "weights", "done"): "foreign",
        foreign(tmp_path / "being taken over", "done", f"{'0' * 20}.pending"): "foreign",
        foreign(tmp_path / "their torn one", "weights"): "unfinished",
        foreign(tmp_path / "empty"): "unfinished",
        crashed(tmp_path / "crashed"): "unfinished",
        lost: "unfinished",
    }.items():
        assert tc.standing(path, marker="done") == expected, path


def test_entries_go_by_number_or_else_by_time(tmp_path):
    for name in ("ck-10", "ck-9", "ck-x", "ck--1", "b.ckpt", "a.ckpt"):
        save(tmp_path / name)
    (tmp_path / "link.ckpt").symlink_to("a.ckpt")
    assert [it.number for it in series(tmp_path).entries()] == [9, 10]
    by_time = tc.Series(tmp_path, suffix=".ckpt").entries()
    assert [it.path for it in by_time] == [str(tmp_path / "b.ckpt"), str(tmp_path / "a.ckpt")]


def latest_on(_rank, directory):
    return series(directory).latest()


def test_latest_passes_over_what_is_torn_or_damaged(tmp_path, caplog):
    assert series(tmp_path / "absent").latest() is None
    crashed(tmp_path / "ck-7")
    foreign(tmp_path / "ck-6", "weights")
    assert series(tmp_path).latest() is None

    (save(tmp_path / "ck-5") / "manifest.pb").write_bytes(b"damaged")
    flip_data_bit(save(tmp_path / "ck-4"))
    next(save(tmp_path / "ck-3", assets={"a": b"0"}).glob("*-assets/a")).write_bytes(b"1")
    with pytest.raises(tc.CorruptionError, match=r"no checkpoint in .* is sound"):
        series(tmp_path).latest()

    foreign(tmp_path / "ck-1", "done")
    assert series(tmp_path).latest() == str(tmp_path / "ck-1")
    save(tmp_path / "ck-2")
    caplog.clear()
    assert series(tmp_path).latest() == str(tmp_path / "ck-2")
    assert [caplog.text.count(it) for it in ("passing over", "falling back from")] == [2, 3]


@pytest.mark.parametrize("name", [".nfs0001", ".fuse_hidden0001"])
def test_what_a_mount_leaves_of_an_open_file_is_no_checkpoint(tmp_path, name):
    save(tmp_path / "ck-1")
    (tmp_path / "ck-2").mkdir()
    (tmp_path / "ck-2" / name).write_bytes(b"data")
    assert tc.Series(tmp_path, prefix="ck-").latest() == str(tmp_path / "ck-1")
    tc.verify(save(tmp_path / "ck-2"))


def test_ranks_share_the_check_and_agree(tmp_path):
    save(tmp_path / "ck-1")
    for number, offset in ((2, -33), (3, -33 - 36)):  # Before the hashes: in y, and in x.
        (file,) = save(tmp_path / f"ck-{number}").glob("*.safetensors")
        contents = bytearray(file.read_bytes())
        contents[offset] ^= 1
        file.write_bytes(contents)
    assert run_ranks(2, latest_on, tmp_path) == [str(tmp_path / "ck-1")] * 2


@pytest.mark.parametrize(
    ("keep", "spare", "left"),
    [
        (None, [], [1, 2, 3, 4, 5, 9]),
        (5, [], [1, 2, 3, 4, 5]),
        (2, [], [4, 5]),
        (2, ["ck-2"], [2, 5]),
        (1, ["ck-2"], [2, 5]),
        (3, ["ck-4"], [3, 4, 5]),
    ],
)
def test_prune(tmp_path, keep, spare, left):
    foreign(tmp_path / "ck-1", "done")
    for number in (2, 3, 4, 5, 9):
        (save(tmp_path / f"ck-{number}") / "notes").touch()
    crashed(tmp_path / "ck-6")
    foreign(tmp_path / "ck-final", "done")
    series(tmp_path).prune(tmp_path / "ck-5", keep=keep, spare=spare)
    assert names(tmp_path) == [*(f"ck-{it}" for it in left), "ck-final"]


def test_prune_spares_a_copy_that_is_arriving_and_what_a_link_leads_to(tmp_path):
    run = tmp_path / "run"
    (save(run / "ck-9") / "manifest.pb").unlink()
    (run / "ck-1").symlink_to(save(tmp_path / "elsewhere"))
    series(run).prune(save(run / "ck-2"), keep=1)
    assert names(run) == ["ck-2", "ck-9"]
    tc.verify(tmp_path / "elsewhere")


def test_prune_refuses_bad_arguments(tmp_path):
    old = save(tmp_path / "ck-1")
    with pytest.raises(tc.InvalidArgumentError, match="no committed checkpoint"):
        series(tmp_path).prune(crashed(tmp_path / "ck-2"), keep=1)
    with pytest.raises(tc.InvalidArgumentError, match="keep must be"):
        series(tmp_path).prune(old, keep=0)
    with pytest.raises(tc.InvalidArgumentError, match="after"):
        tc.remove(old, after=old)
    tc.verify(old)


def test_remove_takes_other_files_only_if_told(tmp_path):
    ours = save(tmp_path / "ours", assets={"sub/a": b""}, expose_assets=True)
    (ours / "notes").touch()
    tc.remove(ours)
    tc.remove(ours / "notes")
    assert names(ours) == ["notes"]
    tc.remove(ours, everything=True)
    tc.remove(ours)
    assert names(tmp_path) == []


def test_removals_follow_a_commit_and_nothing_else(tmp_path):
    old, older = save(tmp_path / "ck-2"), save(tmp_path / "ck-1")
    weights = torch.zeros(20_000_000)
    for is_sabotaged, left in ((True, ["ck-1", "ck-2"]), (False, ["ck-3"])):
        assets = {"blocked": b""}
        if is_sabotaged:  # It cannot be exposed over a directory.
            foreign(tmp_path / "ck-3/blocked", "file")
        handle = tc.save_async(
            tmp_path / "ck-3", {"w": weights}, assets=assets, expose_assets=True, take_over=()
        )
        tc.remove(older, after=handle)
        series(tmp_path).prune(tmp_path / "ck-3", keep=1, after=handle)
        if is_sabotaged:
            with pytest.raises(tc.StorageError, match="blocked"):
                handle.wait()
            tc.save(tmp_path / "other", {})  # It waits for them, and hears of no second failure.
            shutil.rmtree(tmp_path / "ck-3")
        else:
            handle.wait()
        assert names(tmp_path) == [*left, "other"]
    assert not old.exists()


def test_ls_lists_a_series(tmp_path):
    for step, loss in ((5, 2.0), (10, 1.0), (20, 3.0)):
        summary = {"step": step, "metrics": {"loss": loss}, "metric": "loss"}
        save(tmp_path / f"ck-{step}", metadata=summary)
    foreign(tmp_path / "ck-1", "done")
    foreign(tmp_path / "logs", "events")
    crashed(tmp_path / "ck-30")
    rows = [row.split() for row in lines("ls", tmp_path)]
    assert [(row[0], *row[5:]) for row in rows[1:4]] == [
        ("ck-5", "2"),
        ("ck-10", "1", "best"),
        ("ck-20", "3", "latest"),
    ]
    assert [" ".join(row) for row in rows[5:]] == [
        "ck-1 is another program's",
        "ck-30 is unfinished",
    ]
    listed = report("ls", tmp_path)
    assert (listed["latest"], listed["best_step"]) == (str(tmp_path / "ck-20"), 10)
    assert [it["standing"] for it in listed["others"]] == ["foreign", "unfinished"]


def test_ls_lists_other_names_by_time_whatever_their_metadata(tmp_path):
    for name, metadata in (("z.ckpt", [1]), ("a.ckpt", {"step": "x", "metrics": {1: 2, "a": "b"}})):
        save(tmp_path / name, metadata=metadata)
    assert [row.split()[0] for row in lines("ls", tmp_path)[1:3]] == ["z.ckpt", "a.ckpt"]


def test_a_run_is_removed_only_with_everything(path):
    with tc.Manager(path, {"x": torch.ones(1)}) as manager:
        manager.save(1)
    with pytest.raises(tc.InvalidArgumentError, match="is a run"):
        tc.remove(path)
    tc.remove(path, everything=True)
    assert not path.exists()
