"""convert, and the other subcommands on other formats."""

import argparse
import os
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch

import torchcairn as tc
from abilities import needs_old_torch_files
from command import DAMAGED, DIFFERENT, FAILED, PROGRAM, UNSUPPORTED, lines, report, run
from helpers import ROOT, assert_same, flip_data_bit, small_model


@pytest.fixture
def trained(path):
    tc.save(path, {"model": small_model(), "epoch": 3})
    return path


@pytest.fixture
def pickled(tmp_path):
    file = tmp_path / "last.pth.tar"
    torch.save({"model": small_model().state_dict(), "args": argparse.Namespace(lr=0.5)}, file)
    return file


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The command's temporary directory."""
    directory = tmp_path / "scratch"
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


def fake_python(tmp_path, body):
    script = tmp_path / "python"
    script.write_text(f"#!/bin/sh\n{body}\n")
    script.chmod(0o755)
    return {"TORCHCAIRN_PYTHON": str(script)}


def test_export_to_safetensors(trained, tmp_path):
    export = tmp_path / "export"
    found = report("convert", trained, export, "--to", "safetensors", "--select", "model")
    assert (found["format"], found["tensor_count"]) == ("safetensors", 9)
    expected = dict(small_model().state_dict())
    assert_same(safetensors.torch.load_file(export / "model.safetensors"), expected)
    run("diff", trained, export, "--select", "model", "--rename", "model=")
    assert "weight float32[8, 4] 128 B" in lines("show", export)
    assert lines("verify", export) == [f"readable {export}: safetensors has no checksums"]
    os.truncate(export / "model.safetensors", 200)
    run("verify", export, code=DAMAGED)


def test_shards_and_what_is_left_out(trained, tmp_path):
    export = tmp_path / "export"
    said = lines("convert", trained, export, "--to", "safetensors", "--shard-size", "200b")
    assert any(line.startswith("left out epoch ") for line in said)
    assert len(list(export.glob("*.safetensors"))) > 1
    found = report("diff", trained, export, code=DIFFERENT)
    assert ([each["key"] for each in found["removed"]], found["same"]) == (["epoch"], 9)


def test_to_tensorflow_and_back(trained, tmp_path):
    run("convert", trained, tmp_path / "ckpt", "--to", "tf")
    assert report("verify", tmp_path / "ckpt")["checkpoints"][0]["format"] == "tf"
    run("convert", tmp_path / "ckpt", tmp_path / "back")
    run("diff", trained, tmp_path / "back", "--select", "model")


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
)
def test_dtype_rounds_to_the_nearest(name, path, tmp_path):
    noise = torch.randn(300, 1001, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    every_half = torch.arange(2**16).to(torch.int16).view(torch.float16)
    overflows = every_half.isfinite() & ~every_half.to(getattr(torch, name)).double().isfinite()
    if name == "float8_e4m3fn":  # It has no infinity, so torch cuts these down to 448.
        overflows = every_half.isfinite() & (every_half.abs() > 464)
    half = every_half[~every_half.isnan() & ~overflows]  # Those are refused.
    state = {"double": noise, "single": noise.float(), "half": half}
    tc.save(path, state | {"count": torch.arange(3)})
    run("convert", path, tmp_path / "cast", "--dtype", name, "--memory", "1MiB")
    expected = {key: tensor.to(getattr(torch, name)) for key, tensor in state.items()}
    cast = tc.load(tmp_path / "cast")
    # Some versions of torch round a double twice, and so are a step off now and then.
    ours, theirs = ((each.pop("double").double() - noise).abs() for each in (cast, expected))
    assert (ours <= theirs).all()
    assert_same(cast, expected | {"count": torch.arange(3)})


def test_a_double_is_rounded_only_once(path, tmp_path):
    tc.save(
        path, torch.tensor([1 + 2**-11 + 2**-40, -1 - 3 * 2**-11 + 2**-40], dtype=torch.float64)
    )
    run("convert", path, tmp_path / "cast", "--dtype", "float16")
    assert tc.load(tmp_path / "cast").tolist() == [1 + 2**-10, -1 - 2**-10]


def test_convert_replaces_nothing_and_leaves_nothing_after_damage(trained, tmp_path):
    tc.save(tmp_path / "taken", {"x": 1})
    error = report("convert", trained, tmp_path / "taken", code=FAILED)["error"]
    assert (error["kind"], tc.load(tmp_path / "taken")) == ("AlreadyExistsError", {"x": 1})
    flip_data_bit(trained)
    run("convert", trained, tmp_path / "copy", code=DAMAGED)
    assert not (tmp_path / "copy").exists()


def test_convert_through_python_imports_nothing_from_the_working_directory(trained, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported')")
    arguments = ["--to", "torch", "--select", "model.0", "--dtype", "float16"]
    assert report("convert", trained, "out.pt", *arguments, cwd=tmp_path)["tensor_count"] == 2
    weight = small_model()[0].weight.half()
    assert_same(torch.load(tmp_path / "out.pt")["model"]["0.weight"], weight)


def test_show_and_diff_of_a_pickle_leave_no_copy(pickled, trained, scratch):
    assert {"format torch", "lr = 0.5", "weight float32[8, 4] 128 B"} <= set(lines("show", pickled))
    run("diff", pickled, trained, "--select", "model")
    assert not list(scratch.glob("torchcairn-*"))


def test_verify_of_a_pickle(pickled):
    assert lines("verify", pickled) == [f"ok {pickled}"]
    os.truncate(pickled, pickled.stat().st_size // 2)
    assert lines("verify", pickled, code=DAMAGED)[0].startswith("damaged")


@needs_old_torch_files
def test_verify_says_that_the_old_torch_format_has_no_checksums(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert lines("verify", tmp_path / "old.pt")[0].startswith("readable")


def test_what_python_prints_at_start_and_exit_is_no_failure(pickled, path, tmp_path):
    hooks = "import atexit; print('hello'); atexit.register(print, 'bye')"
    (tmp_path / "sitecustomize.py").write_text(hooks)
    variables = {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    assert (
        report("convert", pickled, path, "--to", "torch", variables=variables)["tensor_count"] == 9
    )


def test_a_selected_tensor_and_those_below_it_keep_their_names(path, tmp_path):
    state = {"w": torch.ones(3), "w.w": torch.zeros(5)}
    tc.save(path, state)
    run("convert", path, tmp_path / "out.safetensors", "--to", "safetensors", "--select", "w")
    assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors"), state)


def test_a_distributed_checkpoint_and_a_tensorflow_one():
    found = report("verify", ROOT / "tests/data/dcp", ROOT / "tests/data/tf_saved_model")
    assert [(each["format"], each["status"]) for each in found["checkpoints"]] == [
        ("dcp", "ok"),
        ("tf", "ok"),
    ]


def test_it_says_when_the_package_is_absent(pickled, tmp_path):
    bare = fake_python(tmp_path, f'exec {sys.executable} -I -S "$@"')
    for variables in (bare, {"TORCHCAIRN_PYTHON": str(tmp_path / "absent")}):
        said = run(
            "convert",
            pickled,
            tmp_path / "out",
            "--to",
            "torch",
            variables=variables,
            code=UNSUPPORTED,
        ).stderr
        assert "format torch" in lines("show", pickled, variables=variables)
        assert "needs the Python package torchcairn" in said


def test_a_crash_of_python_is_reported(pickled, tmp_path):
    variables = fake_python(tmp_path, "echo out of memory >&2; kill -KILL $$")
    said = run(
        "convert", pickled, tmp_path / "out", "--to", "torch", variables=variables, code=FAILED
    ).stderr
    assert "exit code 137\nout of memory" in said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_python_and_cleans_up(number, pickled, scratch, tmp_path):
    started = tmp_path / "started"
    variables = fake_python(tmp_path, f"echo $$ > {started}; exec sleep 600")
    with subprocess.Popen(
        [PROGRAM, "convert", pickled, tmp_path / "out", "--to", "torch"],
        env=os.environ | variables,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        while not (started.exists() and started.read_text()):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(number)
    assert process.returncode == -number
    assert not list(scratch.iterdir())
    with pytest.raises(ProcessLookupError):
        os.kill(int(started.read_text()), 0)
