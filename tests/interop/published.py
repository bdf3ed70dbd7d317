"""Published models, as their makers uploaded them. Running this downloads them."""

import os
from pathlib import Path

import huggingface_hub

NAMES = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google/vit-base-patch16-224",
    "sentence-transformers/all-MiniLM-L6-v2",
]


def published(name):
    return Path(os.environ["PUBLISHED_MODELS"]) / name.rpartition("/")[2]


if __name__ == "__main__":
    for each in NAMES:
        if not (done := published(each).with_suffix(".complete")).exists():
            huggingface_hub.snapshot_download(
                each,
                local_dir=published(each),
                allow_patterns=["*.json", "*.txt", "model.safetensors"],
                ignore_patterns=["onnx/*", "coreml/*", "openvino/*"],
            )
            done.touch()
