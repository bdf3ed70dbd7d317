"""However many files a checkpoint comes to have, it can be read."""

import pytest
import torch
from safetensors.torch import save_file

import torchcairn as tc
from helpers import assert_same, data_files, run_python


def test_reuse_does_not_add_files_without_bound(path):
    """One more tensor stops changing at every step, as when layers are frozen one by one."""
    state = [torch.zeros(10) for _ in range(120)]
    counts = []
    with tc.Manager(path, state, reuse=True, keep_last=1, threads=2) as manager:
        for step in range(120):
            for tensor in state[step:]:
                tensor.add_(1)
            manager.save(step)
            counts.append(len(data_files(manager.path(step))))
    assert 5 < max(counts) <= 20
    assert_same(tc.load(path / "119"), state)


def many_native_files(path, state):
    tc.save(path, state, threads=len(state), memory_budget=1 << 30)


def many_safetensors(path, state):
    path.mkdir()
    for key, tensor in state.items():
        save_file({key: tensor}, path / f"{key}.safetensors")
    index = ", ".join(f'"{key}": "{key}.safetensors"' for key in state)
    (path / "model.safetensors.index.json").write_text(f'{{"weight_map": {{{index}}}}}')


@pytest.mark.parametrize("write", [many_native_files, many_safetensors])
def test_more_files_than_descriptors(path, write):
    write(path, {f"w{i}": torch.full((2**20,), float(i)) for i in range(48)})
    assert len(data_files(path)) == 48
    run_python(
        """
        import contextlib, os, resource, torch, torchcairn as tc
        def restore():
            state = {f"w{i}": torch.empty(2**20) for i in range(48)}
            tc.restore(sys.argv[1], state, threads=2)
            assert all(tensor.eq(int(key[1:])).all() for key, tensor in state.items())
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        restore()
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(0))
        for descriptor in taken[:5]:
            os.close(descriptor)
        restore()
        """,
        path,
    )
