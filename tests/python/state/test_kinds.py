"""A new kind of state is one new file. These are the ones of docs/internals/kinds.md."""

import os
import re
import shutil
from pathlib import Path

import pytest

import torchcairn as tc
from helpers import ROOT, run_python
from torchcairn._state.kind import RebuiltKind, register


@pytest.fixture
def run_with_new_kinds(tmp_path):
    package = tmp_path / "site" / "torchcairn"
    shutil.copytree(Path(tc.__file__).parent, package, copy_function=os.symlink)
    page = (ROOT / "docs/internals/kinds.md").read_text()
    for text, name in re.findall(r"```python\n(# _state/kinds/(\w+.py)\n.*?)```", page, re.DOTALL):
        (package / "_state/kinds" / name).write_text(text)
    environment = {**os.environ, "PYTHONPATH": str(package.parent)}
    return lambda code: run_python(code, tmp_path / "checkpoint", env=environment)


def test_the_kinds_in_the_docs(run_with_new_kinds):
    run_with_new_kinds(
        """
        import pytest, torch, torchcairn as tc
        from fractions import Fraction
        import io

        path, log = sys.argv[1], io.StringIO("abc")
        log.read(2)
        lists = {"all": [Fraction(2, 5)] * 2, "box": [Fraction(7)]}
        tc.save(path, {"log": log, "a": Fraction(1, 3), **lists})
        assert tc.load(path, select="a") == {"a": Fraction(1, 3)}

        log, box = io.StringIO(), tc.Value(None)
        live = {"log": log, "a": Fraction(0), "all": [], "box": box}
        assert tc.restore(path, live).values["a"] == Fraction(1, 3)
        assert live == {"log": log, "a": Fraction(1, 3), "all": [Fraction(2, 5)] * 2, "box": box}
        assert (log.read(), box.value) == ("c", [Fraction(7)])

        with pytest.raises(tc.MismatchError, match="select the whole value"):
            tc.load(path, select="a.numerator")

        tc.save(path, [torch.distributions.Normal(torch.ones(2), torch.full((2,), 3.0))] * 2)
        bare, boxed = (torch.distributions.Normal(torch.zeros(2), torch.ones(2)) for _ in range(2))
        box, loc = tc.Value(boxed), boxed.loc
        tc.restore(path, [bare, box])
        assert box.value is boxed and boxed.loc is loc
        assert (loc.tolist(), bare.scale.tolist()) == ([1, 1], [3, 3])

        # Where nothing can be assigned, only an equal one matches.
        tc.save(path, (Fraction(1, 3), torch.ones(1)))
        tc.restore(path, (Fraction(1, 3), torch.ones(1)))
        with pytest.raises(tc.MismatchError, match="0.denominator"):
            tc.restore(path, (Fraction(1, 4), torch.ones(1)))
        """
    )


@pytest.mark.parametrize(
    ("members", "complaint"), [({}, "needs a name"), ({"name": "x", "types": "x.Y"}, "comma")]
)
def test_a_mistake_in_a_kind_is_named(members, complaint):
    with pytest.raises(TypeError, match=complaint):
        register(type("Mistaken", (RebuiltKind,), members))
