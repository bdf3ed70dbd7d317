"""torchmetrics, with each way that it has of keeping state."""

import functools

import torchmetrics as tm
from sweep.jobs import Job, batch
from torch import nn
from torch.utils._pytree import tree_leaves
from torchmetrics import wrappers


def scores(number):
    return batch(number, 12).sigmoid(), (batch(number + 100, 12) > 0).long()


def numbers(number):
    return batch(number, 12), batch(number + 100, 12)


def one_number(number):
    return (batch(number, 1) + number / 10,)


def binary(*classes):
    return tm.MetricCollection([cls(task="binary") for cls in classes])


def job(make, inputs, *, in_a_model):
    metric = make()
    if in_a_model:
        for each in metric.modules():
            if isinstance(each, tm.Metric):
                each.persistent(True)

    def step(number):
        metric.update(*inputs(number))
        return tree_leaves(metric.compute())

    return Job({"metric": nn.ModuleDict({"inner": metric}) if in_a_model else metric}, step)


METRICS = {
    "Accuracy": (lambda: tm.Accuracy(task="binary"), scores),
    "AUROC": (lambda: tm.AUROC(task="binary"), scores),
    "binned-AUROC": (lambda: tm.AUROC(task="binary", thresholds=5), scores),
    "ConfusionMatrix": (lambda: tm.ConfusionMatrix(task="binary"), scores),
    "collection": (lambda: binary(tm.Precision, tm.Recall, tm.F1Score, tm.AUROC), scores),
    "composition": (lambda: tm.MeanSquaredError() + tm.MeanAbsoluteError(), numbers),
    "R2Score": (tm.R2Score, numbers),
    "PearsonCorrCoef": (tm.PearsonCorrCoef, numbers),
    "SpearmanCorrCoef": (tm.SpearmanCorrCoef, numbers),
    "MeanMetric": (tm.MeanMetric, one_number),
    "MaxMetric": (tm.MaxMetric, one_number),
    "CatMetric": (tm.CatMetric, one_number),
    "RunningMean": (lambda: tm.RunningMean(window=5), one_number),
    "BootStrapper": (lambda: wrappers.BootStrapper(tm.MeanSquaredError(), 3), numbers),
    "MinMaxMetric": (lambda: wrappers.MinMaxMetric(tm.MeanSquaredError()), numbers),
}
JOBS = {}
for _name, _parts in METRICS.items():
    JOBS[_name] = functools.partial(job, *_parts, in_a_model=False)
    JOBS[f"{_name}-persistent"] = functools.partial(job, *_parts, in_a_model=True)
