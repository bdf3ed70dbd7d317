"""hdfs:// against a real name node and data node."""

import pytest
from hadoop import Hadoop
from stores import check_conformance, check_killed_rolled_back_and_resumed

from helpers import run_python


@pytest.fixture(scope="module")
def hadoop(tmp_path_factory):
    with Hadoop(tmp_path_factory.mktemp("hadoop")) as running:
        yield running


def test_the_driver_conforms(hadoop):
    check_conformance("hdfs", hadoop.url, hadoop.environment)


def test_a_run_is_killed_rolled_back_and_resumed(hadoop):
    check_killed_rolled_back_and_resumed([f"{hadoop.url}/run", "hdfs:///run"], hadoop.environment)


def test_a_checkpoint_is_replaced_and_exported_without_a_word(hadoop):
    code = """
        import torch, torchcairn as tc

        for value in (1, 2):
            tc.save(sys.argv[1], {"w": torch.full([3], value)})
        tc.convert(sys.argv[1], sys.argv[1] + "-out", "safetensors")
        print(tc.load(sys.argv[1])["w"].tolist(), tc.load(sys.argv[1] + "-out")["w"].tolist())
    """
    result = run_python(code, f"{hadoop.url}/one", env=hadoop.environment)
    assert result.stdout == "[2, 2, 2] [2, 2, 2]\n"
    assert "Exception" not in result.stderr


def test_a_forked_child_and_a_colon_are_refused_with_their_causes(hadoop):
    code = """
        import os, pytest, torchcairn as tc

        tc.save(sys.argv[1], [1])
        with pytest.raises(tc.InvalidArgumentError, match="':'"):
            tc.save(sys.argv[1] + "-12:30", [1])
        if os.fork() == 0:
            with pytest.raises(tc.UnsupportedError, match="spawn"):
                tc.load(sys.argv[1])
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code, f"{hadoop.url}/fork", env=hadoop.environment).stdout == "7\n"


def test_an_outage_is_no_empty_run(hadoop):
    code = """
        import torch, torchcairn as tc

        path = sys.argv[1]
        if sys.argv[2] == "up":
            with tc.Manager(path, {"w": torch.ones(2)}) as manager:
                print(manager.restore())
                manager.save((manager.latest_step() or 0) + 1)
            sys.exit()
        for attempt in (
            lambda: tc.load(path),
            lambda: tc.Manager(path, {}).restore(),
            lambda: tc.Manager(path, {}, read_only=True).restore(),
            lambda: tc.Series(path, "step-").latest(),
        ):
            try:
                print(attempt())
            except tc.StorageError as error:
                print("name node" in str(error))
    """

    def run(state):
        return run_python(
            code, f"{hadoop.url}/outage", state, env=hadoop.environment
        ).stdout.split()

    assert run("up") == ["None"]
    hadoop.kill_name_node()
    try:
        assert run("down") == ["True"] * 4
    finally:
        hadoop.start_name_node()
    assert run("up") == ["1"]
