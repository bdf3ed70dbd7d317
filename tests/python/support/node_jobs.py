"""Jobs of real processes, with a directory for each node."""

import torch
import torch.distributed as dist

import torchcairn as tc
from ranks import record_warnings, run_ranks

ROWS = 12  # For up to four ranks.


class Rank:
    """One rank's manager, of a state that shows which step it is from."""

    def __init__(self, folder, nodes, columns=8, main=None, **options):
        self.number, size = dist.get_rank(), dist.get_world_size()
        self.node = folder / nodes[self.number]
        self.warnings = record_warnings()
        self._whole = torch.arange(ROWS * columns, dtype=torch.int32).reshape(ROWS, columns)
        self.rows = torch.zeros(ROWS // size, columns, dtype=torch.int32)
        self.shared = torch.zeros(3)
        box = (self.number * len(self.rows), 0), self.rows.shape
        sharded = tc.Sharded(self.rows, (ROWS, columns), [box])
        self.manager = tc.Manager(
            main or folder / "run",
            {"rows": sharded, "shared": self.shared},
            node_directory=self.node,
            **{"persist_every": 100} | options,
        )

    def _rows_at(self, value):
        return self._whole.chunk(dist.get_world_size())[self.number] + value

    def save(self, *steps, offset=0):
        for step in steps:
            self.rows.copy_(self._rows_at(step + offset))
            self.shared.fill_(step + offset)
            self.manager.save(step)

    def restore(self, step=None, offset=0):
        restored = self.manager.restore(step)
        if restored is not None:
            assert torch.equal(self.rows, self._rows_at(restored + offset))
            assert self.shared.tolist() == [restored + offset] * 3
        return restored


def _run_rank(_rank, folder, nodes, options, work, arguments):
    return work(Rank(folder, nodes, **options), *arguments)


def run_job(folder, nodes, work, *arguments, dying=(), **options):
    """Calls work(Rank, *arguments) on a rank for each letter of `nodes`. None is ever closed."""
    return run_ranks(
        len(nodes),
        _run_rank,
        *(folder, nodes, options, work, arguments),
        dying=dying,
        end_together="timeout" not in options,
    )


def steps_on(node):
    return sorted(node.glob("run-*/*"))
