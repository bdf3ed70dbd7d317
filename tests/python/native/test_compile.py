"""What reaches the disk, and what comes back, under torch.compile and torch.export."""

import pytest
import torch
from torch._higher_order_ops import while_loop

import torchcairn as tc
from helpers import LIBRARY, assert_same, run_python

ops = torch.ops.torchcairn


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Shuffler(torch.nn.Module):
    def __init__(self, path):
        super().__init__()
        self.path = str(path)
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.register_buffer("held", torch.zeros(2))

    def forward(self, x):
        stale = self.held + 0
        ops.restore_tensors(self.path, ["x"], [self.held])
        before = self.held + 0
        ops.save_tensors(self.path, ["x"], [x])
        ops.restore_tensors(self.path, ["x"], [self.held])
        ops.restore_slices(self.path, ["x"], tensors=[self.weight], shapes=[[2]], origins=[[0]])
        ops.save_shards(self.path, ["x"], [self.weight + 1], [[2]], ["[Shard(0)] on dp=1"], 0)
        return stale, before, self.held + 0, self.weight * x


def exported(module, **options):
    return torch.export.export(module, (torch.ones(2),), **options)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda m: torch.compile(m, backend="aot_eager", fullgraph=True),
        lambda m: torch.compile(m, backend="inductor", fullgraph=True),
        lambda m: exported(m).module(),
    ],
    ids=["aot_eager", "inductor", "export"],
)
def test_no_call_is_dropped_merged_or_moved(path, prepare):
    module = prepare(Shuffler(path))
    check_shuffles(module, path)[3].sum().backward()
    assert_same(module.weight.grad, torch.full((2,), 30.0))


@pytest.mark.parametrize("op", [ops.save_tensors, ops.restore_tensors])
@pytest.mark.parametrize("loops", [False, True])
def test_a_call_in_a_compiled_branch_or_loop_is_an_error(path, op, loops):
    place = str(path)

    def due(x):
        op(place, ["x"], [x.clone()])
        return x + 1

    def step(x):
        if loops:
            return while_loop(lambda x: x.sum() < 3, lambda x: (due(x),), (x,))[0]
        return torch.cond(x.sum() > 0, due, lambda x: x - 1, (x,))

    with pytest.raises(Exception, match=r"cannot be compiled inside torch\.cond"):
        torch.compile(step, backend="aot_eager")(torch.ones(2))


def test_inductor_keeps_an_order_that_costs_memory(path):
    """Its scheduler would rather free what is saved before it allocates what is restored."""

    def swap(first, second, x):
        scaled = x * 2
        ops.restore_tensors(str(path), ["x"], [first])
        ops.save_tensors(str(path), ["x"], [scaled])
        ops.restore_tensors(str(path), ["x"], [second])
        ops.save_tensors(str(path), ["x"], [x.sum(0, keepdim=True)])
        return first.sum() + second.sum()

    first, second = torch.zeros(1000), torch.zeros(1000)
    ops.save_tensors(str(path), ["x"], [torch.ones(1000)])
    torch.compile(swap, fullgraph=True)(first, second, torch.full((1000,), 5.0))
    assert (first[0], second[0], tc.load(path)["x"][0]) == (1, 10, 5000)


def test_a_decomposed_program_keeps_its_calls_through_a_file(tmp_path, path):
    program = exported(Shuffler(path), strict=True).run_decompositions()
    torch.export.save(program, tmp_path / "program.pt2")
    with torch.no_grad():
        check_shuffles(torch.export.load(tmp_path / "program.pt2").module(), path)


def check_shuffles(module, path):
    assert not path.exists()
    ops.save_tensors(str(path), ["x"], [torch.ones(2)])

    for x in (10.0, 20.0, 30.0):
        results = module(torch.full((2,), x, requires_grad=True))
        assert [result[0].item() for result in results] == [x - 10, x - 9, x, x * x]
        assert (tc.load(path)["x"][0], module.held[0], module.weight[0]) == (x + 1, x, x)
    return results


def test_tracing_saves_no_constants(path):
    class Constant(torch.nn.Module):
        def forward(self, x):
            ops.save_tensors(str(path), ["c"], [torch.tensor(3.0)])
            return x

    module = exported(Constant()).run_decompositions().module()
    assert not path.exists()
    module(torch.ones(2))
    assert tc.load(path)["c"] == 3


def through_tensor_ops(path, x):
    ops.save_tensors(path, ["x"], [x])
    return ops.load_tensors(path, ["x"])[0]


def through_state_ops(path, x):
    target = torch.zeros_like(x)
    ops.save(path, {"x": x})
    ops.restore(path, {"x": target})
    return target


def through_the_package(path, x):
    target = torch.zeros_like(x)
    tc.save(path, {"x": x})
    tc.restore(path, {"x": target})
    return target


def through_a_manager(path, x):
    with tc.Manager(f"{path}-run", {"x": x}, overwrite=True) as manager:
        manager.save(0)
    tc.save_async(path, tc.load(manager.path(0))).wait()
    return tc.load(path)["x"]


@pytest.mark.parametrize(
    "round_trip", [through_tensor_ops, through_state_ops, through_the_package, through_a_manager]
)
def test_what_no_graph_can_hold_still_happens_or_is_an_error(path, round_trip):
    class Model(torch.nn.Module):
        def forward(self, x):
            return round_trip(str(path), x + 1) * 2

    compiled = torch.compile(Model(), backend="aot_eager")
    for value in (1.0, 2.0, 3.0):
        assert compiled(torch.full((2,), value))[0] == 2 * (value + 1)
        assert tc.load(path)["x"][0] == value + 1

    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(Model(), backend="aot_eager", fullgraph=True)(torch.ones(2))
    with pytest.raises(RuntimeError, match=r"torchcairn|no data|data pointer"):
        exported(Model())
    assert tc.load(path)["x"][0] == 4


def test_a_rename_in_the_compiler_breaks_only_compiling(path):
    run_python(
        """
        import pytest, torch
        from torch._higher_order_ops import effects

        register = vars(effects).pop("_register_effectful_op")
        import torchcairn as tc
        effects._register_effectful_op = register

        def save(x):
            torch.ops.torchcairn.save_tensors(sys.argv[1], ["x"], [x + 1])
            return x * 2

        save(torch.ones(2))
        with pytest.raises(RuntimeError, match="outside the compiled function"):
            torch.compile(save, backend="aot_eager", fullgraph=True)(torch.zeros(2))
        assert tc.load(sys.argv[1])["x"].tolist() == [2, 2]
        """,
        path,
    )


def test_compiling_without_the_package_is_an_error_and_importing_it_loads_no_compiler(path):
    run_python(
        """
        import pytest, torch

        torch.ops.load_library(sys.argv[2])
        def save(x):
            torch.ops.torchcairn.save_tensors(sys.argv[1], ["x"], [x + 1])
            return x * 2

        with pytest.raises(RuntimeError, match="torchcairn"):
            torch.compile(save, backend="aot_eager", fullgraph=True)(torch.ones(2))
        """,
        path,
        LIBRARY,
    )
    run_python(
        """
        import torchcairn as tc
        tc.save(sys.argv[1], [1])
        assert "torch._dynamo" not in sys.modules
        """,
        path,
    )
