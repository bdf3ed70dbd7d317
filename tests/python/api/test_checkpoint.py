"""torchcairn.Checkpoint."""

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same, small_model, train


def test_numbering_continues_after_a_restore(tmp_path):
    prefix = tmp_path / "ck"
    assert tc.Checkpoint.latest(prefix) is None
    checkpoint = tc.Checkpoint(model=small_model(), epoch=0)
    for epoch in range(10):
        checkpoint.epoch = epoch
        assert checkpoint.save(prefix) == f"{prefix}-{epoch + 1}"
    (tmp_path / "ck-99").mkdir()
    assert tc.Checkpoint.latest(prefix) == f"{prefix}-10"

    fresh = tc.Checkpoint(model=small_model(1), epoch=0)
    fresh.restore(tc.Checkpoint.latest(prefix)).assert_consumed()
    assert (fresh.epoch, fresh.save(prefix)) == (9, f"{prefix}-11")
    assert_same(fresh.model.state_dict(), small_model().state_dict())


def test_write_and_read_leave_the_counter_alone(path, tmp_path):
    checkpoint = tc.Checkpoint(x=torch.ones(1))
    numbered = checkpoint.save(tmp_path / "ck")
    assert checkpoint.write(path) == str(path)
    assert list(tc.load(path)) == ["x"]

    fresh = tc.Checkpoint(x=torch.zeros(1))
    fresh.read(numbered).assert_consumed()
    fresh.restore(path).assert_consumed()
    assert (fresh.save_counter, fresh.x) == (0, 1)
    tc.restore(numbered, {"x": torch.zeros(1)})


def test_the_counter_alone_is_no_match(tmp_path):
    path = tc.Checkpoint(a=torch.ones(1)).save(tmp_path / "ck")
    with pytest.raises(tc.MismatchError, match="nothing was restored"):
        tc.Checkpoint(x=torch.zeros(1)).restore(path, strict=False).assert_nontrivial_match()


def test_a_failed_save_does_not_count(tmp_path):
    checkpoint = tc.Checkpoint(bad=object())
    with pytest.raises(tc.UnsupportedError, match="'bad'"):
        checkpoint.save(tmp_path / "ck")
    assert checkpoint.save_counter == 0


def test_restoring_nothing(path):
    for nowhere in (None, path):
        with pytest.raises(tc.NotFoundError):
            tc.Checkpoint(x=1).restore(nowhere)


def test_the_roots_children_are_at_the_top(path):
    root = nn.ModuleDict({"layer": nn.Linear(1, 1, bias=False)})
    tc.Checkpoint(root, layer=root.layer, step=3).write(path)
    assert list(tc.load(path)) == ["layer.weight", "step"]
    fresh = tc.Checkpoint(nn.ModuleDict({"layer": nn.Linear(1, 1, bias=False)}), step=0)
    fresh.read(path).assert_consumed()
    assert (fresh.step, fresh.root.layer.weight) == (3, root.layer.weight)


def test_a_keyword_must_be_the_roots_own_object():
    with pytest.raises(tc.InvalidArgumentError, match="'x'"):
        tc.Checkpoint({"x": torch.ones(2)}, x=torch.ones(2))
    with pytest.raises(tc.InvalidArgumentError, match="'save'"):
        tc.Checkpoint(save=1)


def test_a_root_that_loads_itself_shares_the_top_with_keywords(tmp_path):
    def make(seed):
        model = small_model(seed)
        model.register_load_state_dict_post_hook(lambda *_: None)
        return tc.Checkpoint(model, step=seed)

    path = make(0).save(tmp_path / "ck")
    fresh = make(1)
    fresh.restore(path).assert_consumed()
    assert (fresh.step, fresh.save_counter) == (0, 1)
    assert_same(fresh.root.state_dict(), small_model(0).state_dict())


def test_attributes_that_are_set_later_are_restored(path):
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, range(2))
    tc.Checkpoint(model=model, opt=optimizer, step=2).write(path)

    late = tc.Checkpoint()
    status = late.read(path)
    late.model = small_model(1)
    late.opt = torch.optim.Adam(late.model.parameters())
    assert status.pending == ["step"]
    late.step = 0
    status.assert_consumed()
    assert late.step == 2
    assert_same(late.opt.state_dict(), optimizer.state_dict())


def test_a_flat_checkpoint_matches_by_name(path):
    saved = small_model().state_dict()
    torch.ops.torchcairn.save_tensors(
        str(path), [*saved, "spare"], [*saved.values(), torch.ones(1)]
    )
    model = small_model(1)
    status = tc.Checkpoint(model=model).read(path).assert_existing_objects_matched()
    assert status.unused == ["spare"]
    assert_same(model.state_dict(), saved)

    status = tc.Checkpoint(a=small_model(1), b=small_model(1)).read(path, strict=False)
    assert status.expect_partial().restored == [], "a name that two modules have is not guessed at"


def test_a_nested_checkpoint_that_is_still_empty_is_left_to_be_filled(tmp_path):
    path = tc.Checkpoint(inner=tc.Checkpoint(model=small_model())).save(tmp_path / "ck")
    outer = tc.Checkpoint(inner=tc.Checkpoint())
    status = outer.restore(path)
    outer.inner.model = small_model(1)
    status.assert_consumed()
    assert_same(outer.inner.model.state_dict(), small_model().state_dict())
