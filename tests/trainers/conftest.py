import os

import pytest
import torch

from torchcairn.integrations import _common

os.environ["TOKENIZERS_PARALLELISM"] = "false"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _warnings_come_again():
    _common.warn_of_fallback.cache_clear()
