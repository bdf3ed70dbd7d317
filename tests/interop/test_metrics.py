"""torchmetrics' metrics that several ranks have counted, against the library's own results."""

import os
import textwrap

import pytest
import safetensors.torch
import torch
import torchmetrics

import torchcairn as tc
from helpers import ROOT, run_python
from ranks import run_ranks


class Extremes(torchmetrics.Metric):
    """Its reductions are its own, or none."""

    def __init__(self):
        super().__init__()
        self.add_state("product", torch.tensor(1.0), lambda parts: parts.prod(0))
        self.add_state("seen", [], None)

    def update(self, values):
        self.product *= values.prod()
        self.seen.append(values.sum())

    def compute(self):
        return self.product + torch.stack(list(self.seen)).sum()


def metrics():
    return {
        "sum": torchmetrics.SumMetric(),
        "mean": torchmetrics.MeanMetric(),
        "max": torchmetrics.MaxMetric(),
        "min": torchmetrics.MinMetric(),
        "cat": torchmetrics.CatMetric(),
        "pearson": torchmetrics.PearsonCorrCoef(),
        "error": torchmetrics.MeanSquaredError(),
    }


def count(state, batch):
    values = torch.arange(3.0) * (batch + 1) + batch
    for name, metric in state.items():
        metric.update(*((values, values**2) if name in ("pearson", "error") else (values,)))


def results(state):
    return {name: sorted(it.compute().view(-1).tolist()) for name, it in state.items()}


def counted(batches):
    state = metrics()
    for batch in batches:
        count(state, batch)
    return state


def save_counts(rank, path):
    tc.save(path, counted([rank]))


def go_on(rank, path):
    tc.restore(path, live := counted([99]))
    count(live, 10 + rank)
    return results(live)


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_together_have_counted_what_the_saved_ones_had(tmp_path, size):
    run_ranks(2, save_counts, tmp_path / "ck")
    expected = results(counted([0, 1, *range(10, 10 + size)]))
    for found in run_ranks(size, go_on, tmp_path / "ck"):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


def test_one_process_gets_the_counts_of_all_ranks(tmp_path):
    run_ranks(2, save_counts, tmp_path / "ck")
    live = counted([99])
    # Its moments have no reduction, so one process cannot hold those of two.
    with pytest.raises(tc.MismatchError, match="Exclude the metric"):
        tc.restore(tmp_path / "ck", live)
    tc.restore(tmp_path / "ck", live, exclude="pearson")
    assert results(live) == results(counted([0, 1])) | {
        "pearson": results(counted([99]))["pearson"]
    }


def save_extremes(rank, path):
    (metric := Extremes()).update(torch.tensor([2.0, 3.0 + rank]))
    tc.save(path, {"metric": metric})


def test_a_metric_is_merged_by_a_reduction_of_its_own(tmp_path):
    run_ranks(2, save_extremes, tmp_path / "ck")
    tc.restore(tmp_path / "ck", {"metric": (live := Extremes())})
    assert live.compute() == 6 * 8 + 5 + 6


def with_persistent_metrics():
    model = torch.nn.ModuleDict({"sum": torchmetrics.SumMetric(), "max": torchmetrics.MaxMetric()})
    for metric in model.values():
        metric.persistent(True)
    return model


def save_model(rank, path):
    count(model := with_persistent_metrics(), rank)
    tc.save(path, {"model": model})


def test_load_and_export_merge_persistent_states(tmp_path):
    run_ranks(2, save_model, tmp_path / "ck")
    tc.export(tmp_path / "ck", tmp_path / "out")
    exported = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    for weights in (tc.load(tmp_path / "ck")["model"], exported):
        assert (weights["sum.sum_value"], weights["max.max_value"]) == (3 + 9, 5)


def ranking(batches):
    metric = torchmetrics.classification.BinaryAUROC()
    for batch in batches:
        metric.update(torch.arange(6.0).add(batch).sin().abs(), torch.arange(6) % 2)
    return metric


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("names", [("AUROC", "AveragePrecision"), ("Precision", "Recall")])
def test_members_that_share_their_counts_count_the_next_batch_once(tmp_path, names, is_used):
    def collection(batches):
        made = torchmetrics.MetricCollection([getattr(torchmetrics, it)("binary") for it in names])
        for batch in batches:
            update(made, batch)
        return made

    def update(made, batch):
        made.update(torch.arange(6.0).add(batch).sin().abs(), torch.arange(6) % 2)

    tc.save(tmp_path / "ck", collection(range(3)))
    tc.restore(tmp_path / "ck", live := collection([9] * is_used))
    update(live, 3)
    assert live.compute() == collection(range(4)).compute()


def save_while_synchronized(rank, path):
    state = {"ranking": ranking([rank]), "sum": counted([rank])["sum"]}
    with state["ranking"].sync_context(), state["sum"].sync_context():
        tc.save(path, state)


def compute_at_once(_rank, path):
    tc.restore(path, live := {"ranking": ranking([]), "sum": torchmetrics.SumMetric()})
    return results(live)


@pytest.mark.parametrize("size", [2, 3])
def test_synchronized_counts_are_saved_once_and_can_be_computed_at_once(tmp_path, size):
    run_ranks(2, save_while_synchronized, tmp_path / "ck")
    expected = results({"ranking": ranking([0, 1]), "sum": counted([0, 1])["sum"]})
    assert run_ranks(size, compute_at_once, tmp_path / "ck") == [expected] * size


@pytest.mark.parametrize("persistent", [False, True])
def test_lists_come_back_on_the_metrics_device(tmp_path, persistent):
    if persistent and os.environ.get("TORCHCAIRN_TEST_DEVICE") != "cuda":
        pytest.skip("its state dict copies tensors in a way that the simulated device lacks")
    code = f"""
    import torchmetrics
    def make(**options):
        metric = torchmetrics.CatMetric(nan_strategy="disable", **options).to(FIRST)
        metric.persistent({persistent})
        return metric
    (saved := make()).value.append(torch.ones(3, device=FIRST))
    tc.save(path, saved)
    for on_host in (False, True):
        tc.restore(path, live := make(compute_on_cpu=on_host))
        assert [(it.is_cpu, it.tolist()) for it in live.value] == [(on_host, [1] * 3)]
    """
    start = f"sys.path.append({str(ROOT / 'tests' / 'device')!r})\nfrom accelerator import *\n"
    run_python(start + "path = sys.argv[1]\n" + textwrap.dedent(code), tmp_path / "saved")
