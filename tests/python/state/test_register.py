"""register(). Each test has classes of its own, since a lesson lasts as long as the process."""

import enum
import fractions
import io

import pytest
import torch

import torchcairn as tc
from helpers import assert_same, run_python, small_model


def test_a_refusal_says_how_and_that_works(path):
    class Projector:
        def __init__(self, basis):
            self.basis, self.uses = basis, len(basis)

    saved = {"live": Projector(torch.ones(3)), "absent": Projector(torch.ones(2))}
    with pytest.raises(tc.UnsupportedError, match=r"'live'.*torchcairn\.register\(Projector\)"):
        tc.save(path, saved)
    assert tc.register(Projector) is Projector
    tc.save(path, saved)
    tc.restore(path, live := {"live": (kept := Projector(torch.zeros(1))), "absent": None})
    assert live["live"] is kept
    for name, projector in saved.items():
        assert type(live[name]) is Projector
        assert_same(vars(live[name]), vars(projector))


def test_registered_objects_keep_their_references(path):
    @tc.register
    class Link:
        def __init__(self, other, count):
            self.other, self.count = other, count

    def state(seed):
        first = Link((model := small_model(seed))[0].weight, seed)
        return {"model": model, "second": Link(first, seed), "first": first}

    tc.save(path, state(1))
    tc.restore(path, live := state(0))
    assert live["second"].other is live["first"]
    assert live["first"].other is live["model"][0].weight
    assert (live["first"].count, live["second"].count) == (1, 1)


def test_an_enum(path):
    stage = tc.register(enum.Enum("Stage", "ONE TWO"))
    tc.save(path, {"x": stage.TWO})
    tc.restore(path, live := {"x": None})
    assert live["x"] is stage.TWO is tc.load(path)["x"]


def test_an_object_that_is_restored_in_place(path):
    class Text(io.StringIO):
        pass

    with pytest.raises(tc.UnsupportedError, match=r"register\(Text, \.\.\.\)"):
        tc.save(path, Text())
    tc.register(Text, get_state=Text.getvalue, set_state=Text.write)
    tc.save(path, {"log": Text("so far")})
    tc.restore(path, {"log": (live := Text())})
    assert live.getvalue() == "so far"


def test_a_value_that_is_rebuilt(path):
    class Share(fractions.Fraction):
        pass

    tc.register(
        Share, get_state=Share.as_integer_ratio, rebuild=lambda it: Share(*it), name="share"
    )
    tc.save(path, {"a": Share(1, 3), "b": [Share(2, 7)]})
    tc.restore(path, live := {"a": Share(0), "b": []})
    assert repr(live) == repr(tc.load(path)) == "{'a': Share(1, 3), 'b': [Share(2, 7)]}"


@pytest.mark.parametrize(
    "arguments",
    [
        {"get_state": str},
        {"rebuild": str},
        dict.fromkeys(["get_state", "set_state", "rebuild"], str),
    ],
)
def test_functions_come_in_pairs(arguments):
    with pytest.raises(tc.InvalidArgumentError, match="either set_state or rebuild"):
        tc.register(io.BytesIO, **arguments)


def test_reading_imports_nothing(path, tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import enum\nclass Thing: pass\nMode = enum.Enum('Mode', 'A')"
    )
    saving = """
        import theirs, torchcairn as tc
        tc.register(theirs.Thing)
        tc.save(sys.argv[1], {"thing": theirs.Thing(), "mode": theirs.Mode.A})
    """
    reading = """
        import pytest, torchcairn as tc
        tc.load(sys.argv[1])
        for key in ("thing", "mode"):
            with pytest.raises(tc.MismatchError, match="torchcairn.register"):
                tc.restore(sys.argv[1], {key: None}, select=key)
        print("theirs" in sys.modules)
    """
    run_python(saving, path, cwd=tmp_path)
    assert run_python(reading, path, cwd=tmp_path).stdout == "False\n"


@pytest.mark.parametrize("functions", ["", ", get_state=vars, rebuild=lambda _: Moved()"])
def test_a_class_may_move_to_another_module(path, functions):
    lesson = f"""
        import torchcairn as tc
        Moved = type("Moved", (), {{"__module__": sys.argv[2]}})
        tc.register(Moved{functions})
    """
    run_python(lesson + "    tc.save(sys.argv[1], [Moved()])", path, "old")
    restoring = "    tc.restore(sys.argv[1], live := []); assert type(live[0]) is Moved"
    run_python(lesson + restoring, path, "new")


def test_a_class_with_slots_is_saved_by_them(path):
    @tc.register
    class Slotted:
        __slots__ = ("__hidden", "shown", "unset")

        def __init__(self, value):
            self.shown = self.__hidden = value

        def both(self):
            return self.shown, self.__hidden

    tc.save(path, {"live": Slotted(1), "absent": Slotted(2)})
    tc.restore(path, state := {"live": Slotted(0), "absent": None})
    assert [it.both() for it in state.values()] == [(1, 1), (2, 2)]


def test_a_subclass_that_would_be_rebuilt_as_its_base_is_refused(path):
    class Share(fractions.Fraction):
        pass

    class Percentage(Share):
        pass

    tc.register(Share, get_state=Share.as_integer_ratio, rebuild=lambda pair: Share(*pair))
    with pytest.raises(tc.UnsupportedError, match=r"'x'.*Percentage.*Register it too"):
        tc.save(path, {"x": Percentage(1, 2)})


def test_the_last_registration_that_succeeds_counts(path):
    class Meter:
        def __init__(self, count=0):
            self.count = count

    class Other:
        pass

    tc.register(Other, get_state=vars, rebuild=lambda _: Other(), name="taken")
    tc.register(Meter, get_state=lambda it: {"n": it.count}, rebuild=lambda it: Meter(it["n"]))
    with pytest.raises(tc.InvalidArgumentError, match="another class"):
        tc.register(Meter, get_state=vars, rebuild=Meter, name="taken")
    tc.save(path, {"meter": Meter(1)})
    assert list(tc.open(path)) == ["meter.n"]
    tc.register(Meter)
    tc.save(path, {"meter": Meter(1)})
    assert list(tc.open(path)) == ["meter.count"]
