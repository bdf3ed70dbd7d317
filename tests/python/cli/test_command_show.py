import re

import pytest
import torch

import torchcairn as tc
from command import DAMAGED, DIFFERENT, NOT_FOUND, lines, report, run
from helpers import data_files, flip_data_bit, small_model, train


def tree(*arguments):
    found = lines("show", *arguments)
    return found[found.index("") + 1 :]


def test_a_training_checkpoint_without_its_data(path):
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, [0])
    state = {"model": model, "optimizer": optimizer, "epoch": 3}
    tc.save(path, state, metadata={"note": "hi"}, assets={"words": b"abc"})
    for file in data_files(path):
        file.unlink()
    shown = lines("show", path)
    for line in [
        "format torchcairn",
        "metadata {'note': 'hi'}",
        "assets words (3 B)",
        "weight float32[8, 4] 128 B",
        "exp_avg float32[2, 8] 64 B",
        "lr = 0.001",
        "epoch = 3",
    ]:
        assert line in shown

    found, info = report("show", path), tc.inspect(path)
    assert {key: tuple(each["shape"]) for key, each in found["tensors"].items()} == {
        key: tuple(each.shape) for key, each in info.tensors.items()
    }
    assert found["values"].keys() == info.values.keys()
    assert (found["metadata"], found["assets"]) == ({"note": "hi"}, {"words": 3})
    run("show", path, "--graphviz")


def test_ties_count_once(path):
    shared = torch.zeros(10, 10)
    tc.save(path, {"m": {"embed": shared, "head": shared}}, store_as={"m": torch.bfloat16})
    assert tree(path) == [
        "m dict, 1 tensor 200 B",
        "embed float32[10, 10] stored as bfloat16 200 B",
        "head float32[10, 10] stored as bfloat16 tied to m.embed",
    ]
    assert report("show", path)["tensors"]["m.head"]["tied_to"] == "m.embed"
    drawing = run("show", path, "--graphviz").stdout
    assert len(set(re.findall(r'-> (\w+) \[label="(?:embed|head)"', drawing))) == 1


def test_only_siblings_of_one_structure_are_folded(path):
    state = {f"net.layers.{i}.w": torch.zeros(3 if i == 4 else 2) for i in range(12)}
    tc.save(path, state | {"groups": [{"lr": 0.1}, {"lr": 0.2}]})
    assert tree(path, "--select", "net") == [
        "net.layers 12 tensors 100 B",
        "{0..3,5..11}.w float32[2] 8 B each of 11",
        "4.w float32[3] 12 B",
    ]
    assert len(tree(path, "--select", "net", "--all")) == 13
    assert tree(path, "--select", "net", "--depth", 1)[0] == "net.layers ... 12 tensors 100 B"
    assert {"0.1", "0.2"} <= set(re.findall(r"0\.\d", " ".join(tree(path))))
    run("show", path, "--select", "ne", code=NOT_FOUND)


@pytest.mark.parametrize(
    "name",
    [
        lambda i: f"layers.{i // 400}.experts.{i // 2 % 200}.{'up' if i % 2 else 'down'}",
        lambda i: f"table_{i}",
        lambda i: ".".join(f"part{digit}" for digit in f"{i:05}"),
    ],
    ids=["regular", "wide", "deep"],
)
def test_20000_tensors_stay_readable(name, path):
    tc.save(path, {name(i): row for i, row in enumerate(torch.zeros(20_000, 1))})
    shown = lines("show", path)
    assert "holds 20,000 tensors, 80 kB" in shown
    assert len(shown) < 220
    assert sum("float32[1]" in line for line in tree(path, "--all")) == 20_000
    assert len(report("show", path)["tensors"]) == 20_000


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (torch.zeros(2), ["(the state) float32[2] 8 B"]),
        ({}, []),
        ({"": 1, "a": 2, "a.b": 3}, ["'' = 1", "a = 2", "b = 3"]),
        ({"long": "é" * 100}, [f"long = '{'é' * 50}..."]),
    ],
)
def test_odd_states(state, expected, path):
    tc.save(path, state)
    assert tree(path) == expected


def test_a_cycle_and_a_key_of_many_segments(path):
    state = {"a." * 100_000 + "z": 1}
    state["self"] = state
    tc.save(path, state)
    assert "self dict same as the state" in tree(path, "--all")
    assert 'n0 -> n0 [label="self"]' in run("show", path, "--graphviz").stdout


def test_values_in_json(path):
    values = {"inf": -float("inf"), "pair": (1, 2.5), "data": b"\xff", "none": None, "t": True}
    tc.save(path, values)
    expected = values | {"inf": "-Infinity", "pair": [1, 2.5], "data": r"b'\xff'"}
    assert report("show", path)["values"] == expected


def test_graphviz_links_slots_to_their_parameters(path):
    model = torch.nn.Linear(4, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    train(model, optimizer, [0])
    tc.save(path, {"model": model, "optimizer": optimizer})
    drawing = run("show", path, "--graphviz").stdout
    targets = {label: node for node, label in re.findall(r'-> (\w+) \[label="(.*)"', drawing)}
    assert f"{targets['model.weight']} -> {targets['weight']} [style=dashed" in drawing
    assert run("show", path, "--graphviz", "--depth", 1).stdout.count("->") == 2


NAMES = ["\x1b[2Jclear", "two\nlines", "\x9b31m", "\u202eright", "nul\0", '"];x[a="', "&lt;\\N\\"]


def test_names_stay_text(tmp_path):
    directory = tmp_path / "run\x1b[1m"
    state = {name: {name: torch.zeros(1), "value": name} for name in NAMES}
    with tc.Manager(directory, state, metadata=NAMES) as manager:
        manager.save(1, dict.fromkeys(NAMES, 1.0))
    path = directory / "1"
    tc.save(tmp_path / "empty", {})
    flip_data_bit(path)

    for code, *arguments in [
        (0, "ls", directory),
        (0, "show", directory, "--all"),
        (0, "show", path, "--graphviz"),
        (NOT_FOUND, "show", path, "--select", "x"),
        (DAMAGED, "verify", directory),
        (DIFFERENT, "diff", path, tmp_path / "empty"),
    ]:
        result = run(*arguments, code=code)
        text = result.stdout + result.stderr
        assert r"\x1b" in text
        assert all(line.isprintable() and not line.startswith("lines") for line in text.split("\n"))

    assert list(report("show", path)["values"].values()) == NAMES
    assert set(report("ls", directory)["steps"][0]["metrics"]) == set(NAMES)

    drawing = run("show", path, "--graphviz").stdout
    statement = r'  \w+( -> \w+)? \[label="([^"\\]|\\["\\])*"(, \w+=\w+)?\];'
    assert all(re.fullmatch(statement, line) for line in drawing.splitlines()[3:-1])
    assert r'"&amp;lt;\\N\\"' in drawing


def test_wide_characters_keep_the_columns_in_line(path):
    tc.save(path, {"重み": torch.ones(2), "bias": torch.ones(2)})
    shown = run("show", path).stdout.replace("重み", "wide").splitlines()
    starts = [line.index("float32") for line in shown if "float32[2]" in line]
    assert len(starts) == 2
    assert starts[0] == starts[1]
