"""Modules: wrappers, hooks, and those that have no data yet."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import torchcairn as tc
from helpers import assert_same, run_python, small_model, train


def with_hook(module):
    module.register_load_state_dict_post_hook(lambda *_: None)
    return module


@pytest.mark.parametrize("outer", [lambda module: module, with_hook])
def test_wrappers_add_nothing_to_keys(path, outer):
    def wrapped(model):
        layers = (
            nn.DataParallel(model[0]),
            checkpoint_wrapper(model[1]),
            model[2],
            torch.compile(model[3]),
        )
        return torch.compile(nn.DataParallel(outer(nn.Sequential(*layers))))

    tc.save(path, wrapped(small_model(0)))
    assert_same(tc.load(path), small_model(0).state_dict())
    model = small_model(1)
    tc.restore(path, wrapped(model))
    assert_same(model.state_dict(), small_model(0).state_dict())


def test_a_child_that_is_merely_named_module_keeps_its_name(path):
    tc.save(path, nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}))
    assert list(tc.load(path)) == ["module.weight"]


def test_non_persistent_buffers_are_left_out(path):
    module = nn.Module()
    module.register_buffer("cache", torch.ones(1), persistent=False)
    tc.save(path, module)
    assert tc.load(path) == {}


class WithExtra(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("outer", [lambda module: module, with_hook])
@pytest.mark.parametrize("extra", [{"scale": torch.ones(3), "names": {"a": 1}}, torch.ones(5), 7])
def test_extra_state(path, extra, outer):
    tc.save(path, nn.Sequential(WithExtra(extra)))
    live = outer(nn.Sequential(WithExtra(None)))
    tc.restore(path, live)
    assert_same(live[0].extra, extra)


def test_extra_state_in_a_temporary_state_dict_is_an_error(path):
    tc.save(path, WithExtra(7))
    with pytest.raises(tc.MismatchError, match="_extra_state"):
        tc.restore(path, WithExtra(0).state_dict())


class Old(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.full((2,), 2.0))


class New(Old):
    """Version 2 swaps a and b, and has a new buffer."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < 2:
            state[prefix + "a"], state[prefix + "b"] = state[prefix + "b"], state[prefix + "a"]
            state[prefix + "count"] = torch.tensor(9)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_version_upgrades_see_the_saved_version(path):
    tc.save(path, {"old": nn.Sequential(Old())})
    live = nn.Sequential(New())
    tc.restore(path, {"new": live}, rename={"old": "new"})
    assert (live[0].a[0], live[0].b[0], live[0].count) == (2, 1, 9)

    tc.save(path, live)
    again = nn.Sequential(New())
    tc.restore(path, again)
    assert_same(again.state_dict(), live.state_dict())


def test_a_hook_may_change_shapes_but_nothing_is_cast_or_skipped_silently(path):
    def grow(module, state, prefix, *_):
        state[prefix + "bias"] = state[prefix + "bias"].repeat(2)

    tc.save(
        path, {"layer": {"weight": torch.ones(2, 1).double(), "bias": torch.ones(1), "stray": 1}}
    )
    layer = nn.Linear(1, 2)
    layer.register_load_state_dict_pre_hook(grow)
    with pytest.raises(tc.MismatchError, match="partly written"):
        tc.restore(path, {"layer": layer})
    status = tc.restore(path, {"layer": layer}, strict=False)
    assert (status.restored, status.mismatched, status.unused) == (
        ["layer.bias"],
        ["layer.weight"],
        ["layer.stray"],
    )
    assert layer.bias.tolist() == [1, 1]
    assert not (layer.weight == 1).any()
    assert tc.restore(path, {"layer": layer}, strict=False, cast=True).expect_partial().cast == [
        "layer.weight"
    ]
    assert (layer.weight == 1).all()


def test_state_dict_hooks_decide_what_is_saved(path):
    def make():
        layer = nn.Linear(2, 2)
        layer.register_state_dict_post_hook(
            lambda _, state, prefix, __: state.update({prefix + "bias": state[prefix + "bias"] * 2})
        )
        layer.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *__: state[prefix + "bias"].div_(2)
        )
        return nn.Sequential(layer)

    saved, live = make(), make()
    tc.save(path, saved)
    assert_same(tc.load(path)["0.bias"], saved[0].bias * 2)
    tc.restore(path, live)
    assert_same(live[0].bias, saved[0].bias)


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.spectral_norm,
    ],
)
def test_parametrizations(path, wrap):
    saved, live = (nn.Sequential(wrap(nn.Linear(3, 3))).eval() for _ in range(2))
    tc.save(path, saved)
    tc.restore(path, live)
    assert_same(live(torch.eye(3)), saved(torch.eye(3)))


def test_lazy_modules_are_materialised_with_their_optimizer(path):
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, range(2))
    tc.save(path, {"model": model, "opt": optimizer})

    lazy = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(2))
    fresh = torch.optim.Adam(lazy.parameters())
    tc.restore(path, {"model": lazy, "opt": fresh})
    train(model, optimizer, [2])
    train(lazy, fresh, [2])
    assert_same(lazy.state_dict(), model.state_dict())


@pytest.mark.parametrize("outer", [lambda module: module, with_hook])
def test_a_model_on_the_meta_device_is_materialised_with_its_ties(path, outer):
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        model[0].bias.requires_grad_(False).note = "kept"
        return {"model": outer(model), "opt": torch.optim.Adagrad(model.parameters())}

    saved = make()
    train(*saved.values(), range(2))
    tc.save(path, saved)
    with torch.device("meta"):
        live = make()
        tc.restore(path, live)
    assert live["model"][2].weight is live["model"][0].weight
    assert (live["model"][0].bias.requires_grad, live["model"][0].bias.note) == (False, "kept")
    for state in (saved, live):
        train(*state.values(), [2])
    assert_same(live["model"].state_dict(), saved["model"].state_dict())


def test_materialising_makes_no_second_copy(path):
    tc.save(path, {"weight": torch.ones(8192, 8192)})
    run_python(
        """
        import torch, torchcairn as tc
        from helpers import peak_memory as peak
        model = torch.nn.Linear(8192, 8192, bias=False, device="meta")
        before = peak()
        tc.restore(sys.argv[1], model)
        assert peak() - before < (256 + 64) * 2**20, peak() - before
        assert model.weight.min() == 1
        """,
        path,
    )


def test_meta_buffers_that_were_not_saved_are_named(path):
    tc.save(path, {"model": nn.Module()})
    model = nn.Module()
    model.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(tc.MismatchError, match=r"model\.table: it is on the meta device"):
        tc.restore(path, {"model": model})


def test_children_get_their_values_when_attached(path):
    saved = nn.Module()
    saved.blocks = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    saved.head = nn.Sequential(nn.Linear(2, 1))
    saved.gain = nn.Parameter(torch.ones(1))
    saved.register_buffer("count", torch.tensor(5))
    tc.save(path, {"model": saved})

    live = nn.Module()
    live.blocks = nn.ModuleList([nn.Linear(2, 2)])
    status = tc.restore(path, {"model": live}, strict=False)
    assert len(status.pending) == 6
    tc.save(path, {"replaced": True})

    live.blocks.append(nn.Linear(2, 2))
    live.head = nn.Sequential()
    assert status.pending == [
        "model.count",
        "model.gain",
        "model.head.0.bias",
        "model.head.0.weight",
    ]
    live.head.append(nn.Linear(2, 1))
    live.gain = nn.Parameter(torch.zeros(1))
    live.register_buffer("count", torch.tensor(0))
    assert status.assert_consumed().pending == []
    assert_same(live.state_dict(), saved.state_dict())

    live.gain = nn.Parameter(torch.zeros(1))
    assert live.gain == 0, "replacing a child restores nothing"


def test_attaching_follows_the_latest_restore_and_reports_misfits(tmp_path, caplog):
    live = nn.ModuleDict()
    for number in (1.0, 2.0):
        tc.save(
            tmp_path / str(number),
            {name: torch.full((1, 1), number) for name in ("a.weight", "b.weight", "c.weight")},
        )
        status = tc.restore(tmp_path / str(number), live, strict=False).expect_partial()
    live["a"] = nn.Linear(1, 1, bias=False)
    assert live["a"].weight == 2
    live["b"] = nn.Linear(3, 1, bias=False)
    assert status.mismatched == ["b.weight"]
    assert "'b.weight' was attached, but not restored" in caplog.text
    status.drop_pending()
    live["c"] = nn.Linear(1, 1, bias=False)
    assert live["c"].weight != 2
    assert (status.pending, status.unused) == ([], ["c.weight"])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [lambda: nn.LSTM(2, 3), lambda: nn.GRU(2, 3), lambda: nn.utils.weight_norm(nn.Linear(2, 3))],
)
def test_meta_modules_that_keep_references_to_their_parameters(path, make):
    saved = make()
    tc.save(path, saved)
    with torch.device("meta"):
        live = make()
    tc.restore(path, live)
    assert_same(live(torch.ones(4, 2)), saved(torch.ones(4, 2)))


def test_a_module_that_loads_itself_keeps_ties_selections_and_casts(path):
    saved = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(saved.parameters())
    train(saved, optimizer, [0])
    tc.save(path, {"model": saved, "opt": optimizer})

    live = with_hook(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    assert tc.restore(path, {"model": live}, select="model.0").restored == [
        "model.0.bias",
        "model.0.weight",
    ]
    fresh = torch.optim.Adam(live.double().parameters())
    tc.restore(path, {"model": live, "opt": fresh}, cast=True)
    assert fresh.state[live[0].weight]["exp_avg"].dtype == torch.float64
    live[1].weight = live[0].weight
    with pytest.raises(tc.MismatchError, match=r"model\.1\.weight: it is tied"):
        tc.restore(path, {"model": live}, select="model", cast=True)


def test_a_hook_that_makes_a_dtype_that_cannot_be_stored_is_a_mismatch(path):
    def to_bits(_module, state, *_):
        state["bias"] = torch.empty(2, dtype=torch.uint4)

    tc.save(path, nn.Linear(2, 2))
    live = nn.Linear(2, 2)
    live.register_load_state_dict_pre_hook(to_bits)
    status = tc.restore(path, live, strict=False)
    assert (status.restored, status.mismatched) == (["weight"], ["bias"])


def with_buffer(buffer):
    module = nn.Linear(2, 2)
    module.register_buffer("average", buffer)
    return module


@pytest.mark.parametrize("outer", [lambda module: module, with_hook])
def test_a_buffer_that_is_none_is_filled_if_it_was_saved(path, outer):
    tc.save(path, [with_buffer(average := torch.rand(2, 3).T), with_buffer(None)])
    tc.restore(path, live := [outer(with_buffer(None)) for _ in range(2)])
    assert_same(live[0].average, average)
    assert live[0].average.stride() == average.stride()
    assert live[1].average is None


def tied_pair():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module[1].weight = module[0].weight
    return module


def expanded():
    return with_buffer(torch.rand(1).expand(3))


MODULES = [
    lambda: nn.Linear(2, 2),
    lambda: nn.Linear(2, 3),
    lambda: nn.Linear(2, 2, bias=False),
    lambda: nn.Linear(2, 2).double(),
    lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)),
    lambda: with_buffer(torch.rand(3)),
    lambda: with_buffer(torch.rand(())),
    lambda: with_buffer(torch.rand(1)),
    lambda: with_buffer(torch.arange(3)),
    lambda: with_buffer(None),
    tied_pair,
    expanded,
]


@pytest.mark.parametrize(
    "options",
    [{}, {"cast": True}, {"exclude": lambda key: key == "m.bias"}],
    ids=["plain", "cast", "exclude"],
)
@pytest.mark.parametrize("store_as", [None, {"": torch.bfloat16}], ids=str)
def test_a_hook_changes_no_rule_of_matching(path, options, store_as):
    def outcome(make, outer):
        torch.manual_seed(0)
        status = tc.restore(path, {"m": outer(live := make())}, strict=False, **options)
        lists = ("restored", "cast", "missing", "mismatched")
        found = [sorted(getattr(status, name)) for name in lists]
        return [*found, sorted({*status.unused, *status.pending})], dict(live.state_dict())

    for first, make_saved in enumerate(MODULES):
        tc.save(path, {"m": make_saved()}, store_as=store_as)
        for second, make in enumerate(MODULES):
            hooked, plain = outcome(make, with_hook), outcome(make, lambda module: module)
            if make is tied_pair and "m.1.weight" in plain[0][3]:
                # Its first key is loaded before the hook of the second has run.
                assert "m.1.weight" in hooked[0][3]
                continue
            assert hooked[0] == plain[0], f"{first} into {second}"
            assert_same(hooked[1], plain[1], f"{first} into {second}")


def test_a_module_without_a_hash_gets_its_late_child(path):
    class Equal(nn.Module):
        __hash__ = None

    tc.save(path, {"m": nn.ModuleDict({"late": (layer := nn.Linear(1, 1))})})
    tc.restore(path, {"m": (live := Equal())}, strict=False)
    live.late = nn.Linear(1, 1)
    assert_same(live.late.weight, layer.weight)
