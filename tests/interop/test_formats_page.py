"""The snippets of the pages on other formats run in order, on files that each library wrote."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from published import published
from test_tensorflow import in_tensorflow
from test_transformers import TOKENS
from torch.distributed.checkpoint.state_dict import get_state_dict

import torchcairn as tc
from pages import blocks


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "write",
    [
        "tf.train.Checkpoint(dense=tf.train.Checkpoint(**variables)).write(prefix)",
        "tf.compat.v1.train.Saver({f'dense/{name}': each for name, each in variables.items()})"
        ".save(None, prefix)",
    ],
    ids=["object-based", "name-based"],
)
def test_the_page_runs(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").symlink_to(published("gpt2"))
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    model.save_pretrained("checkpoint-500")
    torch.save(optimizer.state_dict(), "checkpoint-500/optimizer.pt")
    timm = {"state_dict": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    for name in ("model_best.pth.tar", "last.pth.tar"):
        torch.save(timm, name)
    weights, slots = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": slots}, checkpoint_id="dcp/step-900")
    (tmp_path / "pretrained").mkdir()
    layer = "{'kernel': tf.Variable(tf.ones([3, 2])), 'bias': tf.Variable([2.0, 3.0])}"
    in_tensorflow(f"prefix, variables = 'pretrained/model.ckpt', {layer}\n{write}", tmp_path)

    names = {"tc": tc, "torch": torch, "model": model, "optimizer": optimizer}
    names["AutoModelForCausalLM"] = transformers.AutoModelForCausalLM
    moved = {}
    exec("\n".join(blocks("docs/guides/moving.md", "python")), moved)
    names["linear"] = linear = moved["linear"]
    for snippet in blocks("docs/guides/formats.md", "python"):
        if "tf.train" not in snippet:
            exec(snippet, names)
            continue
        targets = "weight, bias = tf.Variable(tf.zeros([2, 3])), tf.Variable(tf.zeros(2))"
        in_tensorflow(f"{targets}\n{snippet}\nassert list(bias.numpy()) == [2, 3]", tmp_path)
    assert (names["state"]["epoch"], linear.bias.tolist()) == (3, [2, 3])
