import os

from ranks import CONTEXT

os.environ |= {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}
LIBRARIES = ["deepspeed", "transformers.trainer", "transformers.models.llama.modeling_llama"]
CONTEXT.set_forkserver_preload([*LIBRARIES, "lightning", "peft", "torchcairn", "pytest"])
