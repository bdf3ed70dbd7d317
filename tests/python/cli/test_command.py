"""What all subcommands share, and ls, verify and gc."""

import contextlib
import os
import pty
import re
import shutil
import subprocess
import sys
import time

import pytest
import torch

import torchcairn as tc
from command import DAMAGED, FAILED, NOT_FOUND, PROGRAM, USAGE, lines, report, run
from helpers import ROOT, data_files, flip_data_bit

SUBCOMMANDS = ["ls", "show", "verify", "diff", "convert", "export", "average", "gc"]


@pytest.fixture
def steps(tmp_path):
    """A run whose best step is 20, and whose lowest loss is at 100."""
    directory = tmp_path / "run"
    with tc.Manager(directory, {"w": torch.ones(250)}, metric="accuracy", mode="max") as manager:
        for step, accuracy, loss in [(5, 0.5, 3.0), (20, 0.9, float("nan")), (100, 0.7, 1.25)]:
            manager.save(step, {"accuracy": accuracy, "loss": loss})
    return directory


def listing(directory):
    return sorted(directory.rglob("*"))


def test_version():
    assert run("--version").stdout == f"torchcairn {tc.__version__}\n"


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_help_has_examples(name):
    assert f"\n  torchcairn {name} " in run("--help").stdout
    text = run(name, "--help").stdout
    assert f"Examples:\n  torchcairn {name} " in text
    manual = (ROOT / "docs/reference/command.md").read_text()
    assert [option for option in re.findall(r"--[a-z-]+", text) if option not in manual] == []


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "list x",
        "ls",
        "ls x --mode up",
        "show x --depth 0",
        "show x --graphviz --json",
        "verify x --memory lots",
        "diff x",
        "diff x y --atol -1",
        "convert x y --to zip",
        "convert x y --to dcp",
        "convert x y --dtype int8",
        "gc x --older-than 5",
        "gc x --older-than=-5s",
    ],
)
def test_bad_usage(arguments):
    assert run(*arguments.split(), code=USAGE).stderr.count("torchcairn: ") == 1


@pytest.mark.parametrize("name", ["ls", "show", "diff", "convert", "gc"])
def test_a_missing_path_is_named(name, path):
    arguments = [name, path, path.with_name("b")][: 3 if name in ("diff", "convert") else 2]
    result = run(*arguments, code=NOT_FOUND)
    assert (result.stdout, str(path) in result.stderr) == ("", True)
    error = report(*arguments, code=NOT_FOUND)["error"]
    assert (error["kind"], str(path) in error["message"]) == ("NotFoundError", True)


def test_it_does_not_load_libtorch():
    libraries = subprocess.check_output(["ldd", PROGRAM], text=True)
    assert not re.search(r"libtorch(?!cairn)|libc10|not found", libraries)


def test_the_wheels_launcher_starts_it_without_importing_torch(steps):
    command = [sys.executable, "-X", "importtime", ROOT / "plugin/cli/launcher.py", "ls", steps]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == run("ls", steps).stdout
    assert "torch" not in result.stderr


def test_output_that_cannot_be_written_is_a_failure(steps):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = subprocess.run(
            [PROGRAM, "ls", steps], stdout=full, stderr=subprocess.PIPE, text=True, check=False
        )
    assert (result.returncode, "cannot write" in result.stderr) == (FAILED, True)


def on_terminal(*arguments, kind="xterm"):
    """What the command draws on a terminal that is its standard error."""
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": kind}
    with subprocess.Popen(
        [PROGRAM, *arguments], stdout=subprocess.DEVNULL, stderr=theirs, env=variables
    ) as process:
        os.close(theirs)
        drawn = b""
        with contextlib.suppress(OSError):  # How a terminal ends.
            while more := os.read(ours, 4096):
                drawn += more
    os.close(ours)
    assert process.returncode == 0
    return drawn.decode()


@pytest.mark.parametrize("name", ["verify", "diff", "convert"])
def test_a_progress_bar_fills_and_is_erased(name, path):
    tc.save(path, {"w": torch.zeros(1_000_000)})
    second = {"verify": [], "diff": [path], "convert": [path.with_name("copy")]}[name]
    drawn = on_terminal(name, path, *second)
    assert f"[{'-' * 20}] 0%" in drawn
    assert f"[{'#' * 20}] 100% of {8 if name == 'diff' else 4} MB" in drawn
    assert drawn.endswith("\r\x1b[K")
    assert "\n" not in drawn


def test_there_is_no_progress_bar_elsewhere(steps):
    assert run("verify", steps).stderr == ""
    assert on_terminal("verify", steps, kind="dumb") == ""


def test_ls(steps):
    table = [re.sub(r"\d{4}-\S+ \S+", "TIME", line) for line in lines("ls", steps)]
    assert table == [
        "step saved size accuracy loss",
        "5 TIME 1 kB 0.5 3",
        "20 TIME 1 kB 0.9 nan best",
        "100 TIME 1 kB 0.7 1.25 latest",
        f"3 checkpoints, {sum(it.stat().st_size for it in steps.glob('*/*')) / 1000:.3g} kB",
    ]


def test_ls_as_json_reads_no_tensor_data(steps):
    for file in steps.glob("*/*.safetensors"):
        file.unlink()
    found = report("ls", steps)
    assert (found["latest"], found["latest_step"]) == (str(steps / "100"), 100)
    assert (found["best"], found["best_step"]) == (str(steps / "20"), 20)
    middle = found["steps"][1]
    assert middle["metrics"] == {"accuracy": 0.9, "loss": "NaN"}
    assert (middle["tensor_bytes"], middle["time"]) == (1000, tc.inspect(steps / "20").time)


def test_ls_ranks_by_another_metric(steps):
    assert report("ls", steps, "--metric", "loss")["best_step"] == 100
    assert report("ls", steps, "--metric", "loss", "--mode", "max")["best_step"] == 5
    assert "'accuracy', 'loss'" in run("ls", steps, "--metric", "los", code=NOT_FOUND).stderr


def test_ls_marks_superseded_and_unreadable_steps(steps):
    with tc.Manager(steps, {"w": torch.ones(250)}) as manager:
        manager.restore(20)
        manager.save(30)
    (steps / "5" / "manifest.pb").write_bytes(b"noise")
    table = lines("ls", steps)
    assert table[1].startswith("5 unreadable")
    assert (table[3].split()[-1], table[4].split()[-1]) == ("latest", "superseded")


def test_ls_of_what_is_no_run(steps, tmp_path):
    assert "torchcairn show" in run("ls", steps / "5", code=USAGE).stderr
    assert "no steps" in run("ls", tmp_path).stdout
    assert report("ls", tmp_path)["latest"] is None


def test_a_run_stands_for_its_latest_checkpoint(steps):
    assert report("show", steps)["path"] == str(steps / "100")
    assert "step 100" in run("show", steps).stderr


def test_all_readers_take_the_same_step_of_a_run_and_pass_over_none(path, tmp_path):
    with tc.Manager(path, {"w": (weight := torch.zeros(1))}) as manager:
        for step in (1, 2):
            weight.fill_(step)
            manager.save(step)
        weight.fill_(3)
        manager.save_recovery(3, 7)
    assert report("show", path)["step"] == tc.load_inference(path)["w"] == 2

    (path / "2" / "manifest.pb").write_bytes(b"")
    run("show", path, code=DAMAGED)
    for read in (tc.load_inference, lambda source: tc.convert(source, tmp_path / "copy")):
        with pytest.raises(tc.CorruptionError, match="2/manifest"):
            read(path)


def test_verify_goes_on_after_a_path_that_cannot_be_listed(steps, tmp_path):
    found = report("verify", tmp_path / ("x" * 300), steps / "5", code=FAILED)
    assert [each["status"] for each in found["checkpoints"]] == ["failed", "ok"]


def test_verify_goes_through_a_whole_run(steps):
    assert lines("verify", steps) == [f"ok {steps / name}" for name in ("5", "20", "100")]
    file = flip_data_bit(steps / "5")
    (steps / "100" / "manifest.pb").write_bytes(b"")
    found = report("verify", steps, code=DAMAGED)
    assert not found["ok"]
    assert [each["status"] for each in found["checkpoints"]] == ["damaged", "ok", "damaged"]
    table = lines("verify", steps, code=DAMAGED)
    assert ("'w'" in table[0], file.name in table[0]) == (True, True)
    assert table[-1] == "2 of 3 checkpoints did not pass"


def test_verify_checks_assets_and_damage_outranks_absence(path, tmp_path):
    tc.save(path, {"x": 1}, assets={"vocabulary": b"abc"})
    run("verify", path, tmp_path / "absent", code=NOT_FOUND)
    (tmp_path / "empty").mkdir()
    run("verify", tmp_path / "empty", code=NOT_FOUND)
    next(path.glob("*-assets/vocabulary")).write_bytes(b"abd")
    run("verify", tmp_path / "absent", path, path.with_name("other"), code=DAMAGED)


def leave_strays(directory, hours):
    """Puts the files of a save that never committed into `directory`, and returns them."""
    source = directory.parent / "source"
    tc.save(source, {"w": torch.zeros(100)}, assets={"notes": b"12345"})
    save_id = data_files(source)[0].name.split("-")[0]
    (source / "manifest.pb").rename(source / f"{save_id}.pending")
    directory.mkdir(exist_ok=True)
    strays = [file.rename(directory / file.name) for file in sorted(source.iterdir())]
    source.rmdir()
    for file in [*strays, directory / f"{save_id}-assets" / "notes"]:
        os.utime(file, (time.time() - hours * 3600,) * 2)
    return strays


def test_gc_removes_old_strays_and_nothing_else(steps):
    (steps / "2024").mkdir()
    (steps / "5" / "model.safetensors").write_bytes(b"mine")
    (steps / "log.pending").write_bytes(b"mine")
    for file in listing(steps):
        os.utime(file, (0, 0))
    clean = listing(steps)
    strays = leave_strays(steps / "5", 25) + leave_strays(steps / "200", 25)
    littered = listing(steps)
    size = sum(file.stat().st_size for file in set(littered) - set(clean) if file.is_file())

    planned = report("gc", steps, "--dry-run")
    assert {each["path"] for each in planned["removed"]} == set(map(str, strays))
    assert planned["removed_bytes"] == size
    assert lines("gc", steps, "--dry-run")[-1].startswith("Would remove 6 files")
    assert listing(steps) == littered

    assert report("gc", steps) == planned | {"dry_run": False}
    assert listing(steps) == clean
    assert lines("gc", steps) == ["Nothing to remove"]
    run("verify", steps)


def test_gc_spares_a_save_with_any_recent_file(path):
    tc.save(path, {"x": 1})
    strays = leave_strays(path, 50)
    os.utime(strays[0], (time.time() - 2 * 3600,) * 2)
    assert len(report("gc", path)["spared"]) == len(strays)
    assert lines("gc", path, "--older-than", "3h")[-1].startswith("Spared 3 files")
    assert len(report("gc", path, "--older-than", "90m")["removed"]) == len(strays)
    assert tc.load(path) == {"x": 1}


def test_a_copy_that_is_arriving_fails_verify_and_is_spared_by_gc(steps):
    (steps / "100" / "manifest.pb").unlink()
    for file in listing(steps):
        os.utime(file, (0, 0))
    before = listing(steps)
    assert "has data but no manifest" in run("verify", steps, code=DAMAGED).stdout
    assert (report("gc", steps)["removed"], listing(steps)) == ([], before)
    run("gc", steps, "--older-than", "0s")
    assert not (steps / "100").exists()


def test_gc_leaves_a_live_run_alone(tmp_path):
    directory = tmp_path / "run"
    directory.mkdir()
    with tc.Manager(directory, {"w": torch.zeros(1_000_000)}, keep_last=2) as manager:
        for step in range(10):
            manager.save(step)
            assert report("gc", directory)["removed"] == []
    assert report("ls", directory)["latest_step"] == 9
    run("verify", directory)


def test_gc_skips_an_unreadable_step_and_follows_no_link(steps, tmp_path):
    elsewhere = leave_strays(tmp_path / "elsewhere", 50)
    (steps / "7").symlink_to(tmp_path / "elsewhere")
    shutil.copyfile(data_files(steps / "5")[0], steps / "5" / "manifest.pb")
    kept = listing(steps / "5")
    strays = leave_strays(steps / "20", 50)
    found = report("gc", steps, "--older-than", "0s", code=DAMAGED)
    assert [each["path"] for each in found["skipped"]] == [str(steps / "5")]
    assert all(file.exists() for file in kept + elsewhere)
    assert not any(file.exists() for file in strays)
