import copy
import math

import pytest
import torch

import torchcairn as tc
from command import DAMAGED, DIFFERENT, NOT_FOUND, PROGRAM, USAGE, lines, report, run
from helpers import NUMERIC_DTYPES, flip_data_bit, run_python, small_model


@pytest.fixture
def saved(tmp_path):
    def save_both(a, b):
        tc.save(tmp_path / "a", a)
        tc.save(tmp_path / "b", b)
        return tmp_path / "a", tmp_path / "b"

    return save_both


def changes(*arguments):
    found = report("diff", *arguments, code=DIFFERENT)["changed"]
    return {each["key"]: (each["differing"], each["largest_difference"]) for each in found}


def test_a_module_equals_its_state_dict(saved):
    paths = saved(small_model(), small_model().state_dict())
    assert lines("diff", *paths) == ["No differences in 9 keys"]
    assert report("diff", *paths)["equal"]


def test_added_removed_and_changed(saved):
    a = {"w": torch.zeros(2, 3), "old": torch.ones(1), "size": torch.ones(2), "step": 1, "x": 0}
    b = {"w": torch.zeros(2, 3), "new": "text", "size": torch.ones(3), "step": 900, "x": 0}
    b["w"][0, 1], b["w"][1, 2] = 0.25, -0.5
    assert lines("diff", *saved(a, b), code=DIFFERENT) == [
        "+ new 'text'",
        "- old float32[1]",
        "~ size float32[2] -> float32[3]",
        "~ step 1 -> 900",
        "~ w float32[2, 3] 2 of 6 differ, by up to 0.5 at [1, 2]",
        "1 added, 1 removed, 3 changed, 1 the same. The largest difference is 0.5, in 'w'",
    ]
    found = report("diff", *saved(a, b), code=DIFFERENT)
    assert found["added"][0]["b"] == {"value": "text"}
    assert found["removed"][0]["a"] == {"dtype": "float32", "shape": [1]}
    assert (found["largest_key"], found["largest_difference"]) == ("w", 0.5)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_against_torch(saved):
    generator = torch.Generator().manual_seed(0)
    a, b, expected = {}, {}, {}
    for dtype in NUMERIC_DTYPES:
        name = str(dtype).removeprefix("torch.")
        wide = torch.complex128 if dtype.is_complex else torch.float64
        both = torch.rand(2, 1000, dtype=wide, generator=generator) * 100
        both = both > 50 if name == "bool" else both - 50 * dtype.is_signed
        a[name], b[name] = both.to(dtype)
        gaps = (a[name].to(wide) - b[name].to(wide)).abs()
        expected[name] = (int(gaps.count_nonzero()), pytest.approx(float(gaps.max())))
    assert changes(*saved(a, b)) == expected


def test_numbers_that_are_easy_to_get_wrong(saved):
    pairs = {
        "same": ([math.nan, math.inf], [math.nan, math.inf]),
        "zero": ([0.0, math.nan], [-0.0, math.nan]),
        "nan": ([0.0, 1.0, 0.0], [9.0, math.nan, 99.0]),
        "inf": ([math.inf], [1.0]),
        "large": ([2**62], [2**62 + 1]),
        "empty": ([], []),
        "scalar": (1.0, 3.0),
    }
    a, b = ({key: torch.tensor(pair[i]) for key, pair in pairs.items()} for i in range(2))
    a["bits"], b["bits"] = torch.tensor([[1, 2], [1, 3]], dtype=torch.uint8).view(torch.bits8)
    a["kind"], b["kind"] = torch.tensor(1), 1
    beyond_tolerance = {
        "nan": (1, "NaN"),
        "inf": (1, "Infinity"),
        "bits": (1, None),
        "kind": (None, None),
    }
    paths = saved(a, b)
    assert changes(*paths, "--atol", 100, "--rtol", 1) == beyond_tolerance
    assert changes(*paths) == beyond_tolerance | {
        "zero": (1, 0),
        "nan": (3, "NaN"),
        "large": (1, 1),
        "scalar": (1, 2),
    }


def test_another_dtype_passes_only_with_a_tolerance(saved):
    w = torch.linspace(1, 2, 100)
    paths = saved({"w": w, "one": w[:1]}, {"w": w.bfloat16(), "one": w[:1].double()})
    assert "~ one float32[1] -> float64[1] same values" in lines("diff", *paths, code=DIFFERENT)
    assert changes(*paths, "--rtol", 1e-4).keys() == {"w"}
    run("diff", *paths, "--rtol", 2**-8)


def test_a_tolerance_covers_all_plain_numbers(saved):
    paths = saved(
        {"one": 1, "betas": (0.9, 0.999), "losses": [0.1], "names": ["a", 1.0]},
        {"one": 1.0, "betas": (0.9, 0.9990001), "losses": [0.2], "names": ["b", 1.0]},
    )
    assert set(changes(*paths)) == {"one", "betas", "losses", "names"}
    assert changes(*paths, "--atol", 0.01) == {"losses": (1, 0.1), "names": (None, None)}


def test_select_and_rename(saved):
    paths = saved({"model": small_model(), "ema": small_model(1)}, small_model())
    run("diff", *paths, "--select", "model", "--rename", "model=")
    assert "0.weight" in changes(*paths, "--select", "ema", "--rename", "ema=")
    assert len(report("diff", *paths, "--select", "model.0", code=DIFFERENT)["removed"]) == 2
    run("diff", *paths, "--select", "model", "--select", "mode", code=NOT_FOUND)
    run("diff", *paths, "--rename", "model=", "--rename", "ema=", code=USAGE)
    run("diff", *paths, "--rename", "model", code=USAGE)


def test_a_broken_tie_is_seen_under_its_own_key(saved):
    shared = torch.zeros(4)
    assert changes(*saved([shared] * 3, [shared, shared, shared + 1])) == {"2": (4, 1)}


def test_assets(tmp_path):
    tc.save(tmp_path / "a", {}, assets={"same": b"1", "edited": b"1", "old": b"1"})
    tc.save(tmp_path / "b", {}, assets={"same": b"1", "edited": b"2", "new": b"1"})
    found = report("diff", tmp_path / "a", tmp_path / "b", code=DIFFERENT)
    assert found["assets"] == {"edited": "changed", "old": "removed", "new": "added"}


def test_damage_is_no_difference(saved):
    a, b = saved(small_model(), small_model())
    assert flip_data_bit(b).name in run("diff", a, b, code=DAMAGED).stderr


def test_rows_against_columns_on_two_ranks(tmp_path):
    run_python(
        """
        import os
        import torch, torch.distributed as dist, torchcairn as tc
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        directory = sys.argv[1]
        child = os.fork()
        rank = int(child == 0)
        dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        w = torch.arange(701 * 503.0).reshape(701, 503)
        tc.save(f"{directory}/rows", {"w": distribute_tensor(w, mesh, [Shard(0)])})
        tc.save(f"{directory}/columns", {"w": distribute_tensor(w, mesh, [Shard(1)])})
        w[650, 400] += 3
        tc.save(f"{directory}/edited", {"w": distribute_tensor(w, mesh, [Shard(1)])})
        dist.barrier()
        os._exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
        """,
        tmp_path,
    )
    assert "w float32[701, 503] 1.41 MB [Shard(1)] on tp=2" in lines("show", tmp_path / "columns")
    for memory in ("1MiB", "64MiB"):
        run("diff", tmp_path / "rows", tmp_path / "columns", "--memory", memory)
        found = report(
            "diff", tmp_path / "rows", tmp_path / "edited", "--memory", memory, code=DIFFERENT
        )
        (change,) = found["changed"]
        assert (change["differing"], change["at"]) == (1, [650, 400])


def peak_megabytes(*arguments):
    """Measured from a small process, because a child starts with its parent's peak."""
    code = """
        import resource, subprocess
        subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL)
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    """
    return int(run_python(code, PROGRAM, *arguments).stdout) / 1024


def test_memory_stays_within_the_budget(saved):
    a = {"large": torch.zeros(16_000_000), "small": list(torch.zeros(5000, 3))}
    b = copy.deepcopy(a)
    b["large"][-1] = b["small"][4999][0] = 2
    paths = saved(a, b)
    assert changes(*paths, "--memory", "8MiB") == {"large": (1, 2), "small.4999": (1, 2)}
    baseline = peak_megabytes("diff", *paths, "--select", "small")
    assert peak_megabytes("diff", *paths, "--memory", "8MiB") < baseline + 12
