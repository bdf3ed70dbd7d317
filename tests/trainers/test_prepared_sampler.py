"""tc.BatchSampler in a loader that Accelerate has prepared, without the integration."""

import pytest
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

import torchcairn as tc


def test_it_is_saved_only_between_epochs(tmp_path):
    sampler = tc.BatchSampler(range(6), 2)
    loader = DataLoader(range(6), batch_sampler=sampler)
    for _ in prepare_data_loader(loader, num_processes=1, process_index=0):
        with pytest.raises(tc.UnsupportedError, match="'data': Accelerate's loader"):
            tc.save(tmp_path / "saved", {"data": sampler})
    tc.save(tmp_path / "saved", {"data": sampler})
    assert tc.load(tmp_path / "saved")["data"]["position"] == 0
