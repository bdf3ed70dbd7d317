"""State past a limit of the format is refused by a process with little memory to spare."""

import pytest

from helpers import run_python

PREAMBLE = """
import functools, resource, torch, torchcairn as tc
def nested(wrap, levels, inner=0):
    return functools.reduce(lambda it, _: wrap(it), range(levels), inner)
def save(state, **options):
    return functools.partial(tc.save, sys.argv[1], {"x": state}, **options)
"""
# What to prepare, and the message that calling it raises.
CASES = {
    "integers": ("save([0] * 33_000_000)", "'x': plain values may take"),
    "large integers": ("save([2**62] * 30_000_000)", "'x': plain values may take"),
    "floats": ("save([0.5] * 34_000_000)", "'x': plain values may take"),
    "strings": ("save(['a'] * 17_000_000)", "'x': plain values may take"),
    "none": ("save((None,) * 33_000_000)", "'x': plain values may take"),
    "long strings": ("save(['a' * 2**20] * 10_000)", "plain values may take"),
    "several lists": ("save([[0] * 900_000 for _ in range(36)])", "plain values may take"),
    "set": ("save({(i, *[0] * 100_000) for i in range(170)} | {b'a' * 2**28})", "plain values"),
    "metadata": ("save(0, metadata=nested(lambda it: [it] * 10, 10))", "metadata: plain values"),
    "deep state": ("save(nested(lambda it: [it], 5000))", "nests too deeply"),
    "deep metadata": ("save(0, metadata=nested(lambda it: [it], 40))", "nests more than"),
    "dict": ("save({i: (i,) for i in range(4_000_001)})", "'x': a state may have 4000000"),
    "nodes": ("save([(i,) for i in range(4_000_001)])", "'x': a state may have 4000000"),
    "edges": ("save([()] * 11_000_000)", "'x': a state may have 4000000"),
    "tensors": ("save(dict.fromkeys(range(4_000_001), torch.ones(1)))", "may have 4000000"),
    "keys": ("save([{name: ()} for name in ['k' * 2**20] * 5000])", "keys and plain values"),
    "boxes": ("save(tc.Sharded(torch.ones(1), [9], [([0], [1])] * 2_000_001))", "2000000 pieces"),
    "elements": ("save(tc.Sharded(torch.ones(0), [2**40] * 2, []))", "too many dimensions or"),
    "op": (
        "functools.partial(torch.ops.torchcairn.save, sys.argv[1], {'x': [0] * 33_000_000})",
        "plain values may take",
    ),
}


@pytest.mark.parametrize(("call", "message"), CASES.values(), ids=CASES)
def test_state_past_a_limit_is_refused_under_a_cap_on_memory(path, call, message):
    code = f"""
call = {call}
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**31,) * 2)
try:
    call()
except RuntimeError as error:  # An op's error has its class in its text.
    assert "UnsupportedError" in repr(error), error
    print(error)
"""
    assert message in run_python(PREAMBLE + code, path).stdout
    assert not path.exists()


def test_a_value_past_a_limit_can_be_excluded(path):
    run_python(PREAMBLE + "save({'a': [0] * 33_000_000, 'b': 1}, exclude='x.a')()", path)
