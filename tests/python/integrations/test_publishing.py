"""publish(), with mock servers. tests/serving has real ones."""

import socket

import pytest
import torch

import torchcairn as tc
from mock_vllm import mock_server
from torchcairn.integrations.vllm import publish


@pytest.fixture
def down():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


@pytest.fixture
def manager(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with tc.Manager(tmp_path, {"model": torch.nn.Linear(2, 2)}) as manager:
        yield manager


def test_it_raises_if_every_server_stays_down(manager, down, caplog):
    with pytest.raises(tc.StorageError, match=f"no server has it.*{down}"):
        publish(manager, 1, down, timeout=0.6)
    assert manager.latest_step() == 1
    assert caplog.text.count("is down") == 1


def test_it_waits_for_a_server_that_is_starting(manager):
    with mock_server(starts_after=1) as (url, heard):
        result = publish(manager, 1, url)
    assert (result.updated, result.down, heard[-1]) == ([url], {}, "/resume")


def test_a_server_that_is_down_holds_no_other_up(manager, down):
    with mock_server() as (url, heard):
        result = publish(manager, 1, [down, url])
    assert (result.updated, list(result.down), heard.count("/pause")) == ([url], [down], 1)


def test_a_server_that_goes_on_with_the_old_step_does_not_pass_for_down(manager):
    with (
        mock_server() as (sound, _),
        mock_server(stalls_at="/pause") as (slow, heard),
        pytest.raises(tc.StorageError, match=f"{slow} did not take step 1"),
    ):
        publish(manager, 1, [sound, slow], timeout=1)
    assert heard[-1] == "/resume"
