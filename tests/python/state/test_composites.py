"""Tensors that are stored as their parts."""

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same
from subclasses import Rounding, Scaled, contents, parts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def dense(seed, density=0.5):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(4, 8, generator=generator) * (
        torch.rand(4, 8, generator=generator) < density
    )


def uncoalesced(matrix):
    once = matrix.to_sparse()
    return torch.sparse_coo_tensor(once.indices().repeat(1, 2), once.values().repeat(2), (4, 8))


def rows(matrix):
    return [row[row != 0] for row in matrix]


def per_channel(matrix, dtype, zeros):
    return torch.quantize_per_channel(matrix, matrix.abs().sum(1) / 99 + 0.01, zeros, 0, dtype)


MAKERS = {
    "coo": lambda it: it.to_sparse(),
    "uncoalesced": uncoalesced,
    "hybrid": lambda it: it.to_sparse(1),
    "csr": lambda it: it.to_sparse_csr(),
    "csc": lambda it: it.to_sparse_csc(),
    "bsr": lambda it: it.to_sparse_bsr((2, 2)),
    "bsc": lambda it: it.to_sparse_bsc((2, 2)),
    "qint8": lambda it: torch.quantize_per_tensor(it, it.abs().max().item() / 99, 1, torch.qint8),
    "qint32": lambda it: torch.quantize_per_tensor(it, 0.001, 0, torch.qint32),
    "quint4x2": lambda it: torch.quantize_per_tensor(it, 0.3, 8, torch.quint4x2),
    "per channel": lambda it: per_channel(it, torch.qint8, torch.arange(4)),
    "float zero points": lambda it: per_channel(it, torch.quint8, torch.full((4,), 99.5)),
    "nested": lambda it: torch.nested.nested_tensor(rows(it)),
    "jagged": lambda it: torch.nested.nested_tensor(rows(it), layout=torch.jagged),
}
SPARSE = list(MAKERS)[:7]


def holding(tensor, *, as_parameter=False, hooked=False):
    module = nn.Module()
    if as_parameter:
        module.held = nn.Parameter(tensor, requires_grad=tensor.is_floating_point())
    else:
        module.register_buffer("held", tensor)
    if hooked:
        module.register_load_state_dict_pre_hook(lambda *_: None)
    return module


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_load_gives_the_same_tensor(path, make):
    tc.save(path, {"x": make(dense(0))})
    assert_same(contents(tc.load(path)["x"]), contents(make(dense(0))))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("make", [*MAKERS.values(), Scaled.of], ids=[*MAKERS, "subclass"])
def test_a_buffer_stays_the_same_object(path, make, hooked):
    tc.save(path, holding(make(dense(0, 0.8))))
    live = holding(held := make(dense(1, 0.3) + torch.eye(4, 8)), hooked=hooked)
    tc.restore(path, live)
    assert live.held is held
    assert_same(contents(held), contents(make(dense(0, 0.8))))


@pytest.mark.parametrize("layout", SPARSE)
def test_a_sparse_parameter_and_its_slots(path, layout):
    def state(seed):
        model = holding(MAKERS[layout](dense(seed, 0.3 + seed / 2)), as_parameter=True)
        return {"model": model, "opt": torch.optim.SGD(model.parameters(), momentum=0.9)}

    saved, live = state(0), state(1)
    saved["opt"].state[saved["model"].held]["momentum_buffer"] = slot = MAKERS[layout](dense(2))
    tc.save(path, saved)
    tc.restore(path, live)
    held = live["model"].held
    assert isinstance(held, nn.Parameter)
    assert held.requires_grad
    assert_same(contents(held), contents(saved["model"].held))
    assert_same(contents(live["opt"].state[held]["momentum_buffer"]), contents(slot))


def test_sparse_momentum_resumes(path):
    def job(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(9, 3, sparse=True)
        return {"model": model, "opt": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    def train(state, steps):
        for step in steps:
            state["opt"].zero_grad()
            state["model"](torch.tensor([step, 2, step])).square().sum().backward()
            state["opt"].step()
        return state["model"].weight

    train(first := job(0), range(4))
    tc.save(path, first)
    tc.restore(path, second := job(1))
    assert_same(train(second, range(4, 8)), train(first, range(4, 8)))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (MAKERS["coo"], MAKERS["csr"]),
        (MAKERS["coo"], torch.clone),
        (torch.clone, MAKERS["coo"]),
        (MAKERS["coo"], lambda it: it[:3].to_sparse()),
        (MAKERS["coo"], lambda it: it.double().to_sparse()),
        (MAKERS["qint8"], MAKERS["qint32"]),
        (MAKERS["qint8"], lambda it: MAKERS["qint8"](it[:3])),
        (Scaled.of, torch.clone),
        (torch.clone, Scaled.of),
        (Scaled.of, lambda it: Scaled.of(it, rounding=Rounding.DOWN)),
        (Scaled.of, lambda it: Scaled.of(it, is_flat=True)),
    ],
)
def test_another_form_is_a_mismatch_that_changes_nothing(path, saved, live, hooked):
    tc.save(path, {"m": holding(saved(dense(0, 1)))})
    module = holding(live(dense(1, 1)), hooked=hooked)
    known = torch.serialization.safe_globals([Scaled, Rounding])
    with known, pytest.raises(tc.MismatchError, match=r"m\.held"):
        tc.restore(path, {"m": module})
    view = (lambda it: it) if live is torch.clone else contents
    assert_same(view(module.held), view(live(dense(1, 1))))


def test_a_subclass_is_stored_as_its_parts(path):
    tc.save(path, {"w": (saved := Scaled.of(dense(0, 1)))})
    assert list(tc.inspect(path).tensors) == ["w.codes", "w.scales"]
    assert_same(tc.load(path)["w"], {"codes": saved.codes, "scales": saved.scales})
    with torch.serialization.safe_globals([Scaled, Rounding]):
        assert_same(parts(tc.load(path)["w"]), parts(saved))


def test_a_subclass_on_the_meta_device_is_materialised(path):
    tc.save(path, saved := holding(Scaled.of(dense(0, 1)), as_parameter=True))
    live = holding(Scaled.of(dense(1, 1).to("meta")), as_parameter=True)
    held = live.held
    tc.restore(path, live)
    assert live.held is held
    assert isinstance(held, nn.Parameter)
    assert_same(parts(held), parts(saved.held))


def test_a_subclass_slot_needs_its_class_from_somewhere(path):
    def state():
        model = nn.Linear(8, 4)
        return {"model": model, "opt": torch.optim.Adam(model.parameters())}

    saved, live = state(), state()
    saved["opt"].state[saved["model"].weight] = {"step": 1, "exp_avg": Scaled.of(dense(0, 1))}
    tc.save(path, saved)
    with pytest.raises(tc.MismatchError, match=r"'opt'.*torchcairn\.register\(Scaled\)"):
        tc.restore(path, live)
    with torch.serialization.safe_globals([Scaled, Rounding]):
        tc.restore(path, live)
    slot = live["opt"].state[live["model"].weight]["exp_avg"]
    assert_same(parts(slot), parts(Scaled.of(dense(0, 1))))


def test_parts_are_not_narrowed(path):
    tc.save(path, {"w": Scaled.of(dense(0, 1)), "x": torch.ones(3)}, store_as={"": torch.bfloat16})
    stored = {key: it.stored_dtype for key, it in tc.inspect(path).tensors.items()}
    assert stored == {"w.codes": torch.int8, "w.scales": torch.float32, "x": torch.bfloat16}


@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamically_quantized_modules(path, layer, dtype):
    def quantized(seed):
        torch.manual_seed(seed)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer(8, 4)), dtype=dtype)

    tc.save(path, saved := quantized(0))
    tc.restore(path, live := quantized(1))
    inputs = dense(2) if layer is nn.LSTMCell else dense(2)[None]
    assert_same(live(inputs), saved(inputs))


def test_statically_quantized_modules(path):
    def quantized(seed):
        torch.manual_seed(seed)
        ao = torch.ao.quantization
        layers = nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(24, 3)
        model = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub()).eval()
        model.qconfig = ao.get_default_qconfig()
        (model := ao.prepare(model))(torch.randn(5, 1, 4, 8))
        return ao.convert(model)

    tc.save(path, saved := quantized(0))
    tc.restore(path, live := quantized(1))
    assert_same(live(dense(2)[None, None]), saved(dense(2)[None, None]))
