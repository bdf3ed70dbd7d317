"""torchao's weights and optimizers, and PEFT's LoRA on top of such weights."""

import functools

import peft
import torch
import torchao.optim
import transformers
from sweep.jobs import Job, batch, network, optimizing
from torch import nn
from torchao import quantization
from torchao.prototype import quantized_training
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.granularity import PerGroup
from torchao.quantization.quantize_.workflows import to_nf4

torch.compiler.set_stance("force_eager")  # The optimizers would compile each step.


def with_nf4(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(to_nf4(layer.weight, 16, 4), requires_grad=False)


def configured(make, **options):
    return lambda model: quantization.quantize_(model, make(**options))


WEIGHTS = {
    "int8": configured(quantization.Int8WeightOnlyConfig),
    "int8-dynamic": configured(quantization.Int8DynamicActivationInt8WeightConfig),
    "int4": configured(
        quantization.IntxWeightOnlyConfig, weight_dtype=torch.int4, granularity=PerGroup(32)
    ),
    "int4-opaque": configured(PrototypeInt4WeightOnlyConfig, group_size=32),
    "fp8": configured(quantization.Float8WeightOnlyConfig),
    "nf4": with_nf4,
}


def inference(quantize):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)).bfloat16()
    quantize(model)
    return Job({"model": model}, lambda number: [model(batch(number, 4, 64).bfloat16())])


def low_bit_optimizer(cls, dtype, **options):
    model = network(width=64).to(dtype)  # Smaller slots would stay as they are.
    return optimizing(model, cls(model.parameters(), **options))


def int8_training():
    model = network(width=64)
    quantization.quantize_(model, quantized_training.int8_weight_only_quantized_training())
    job = optimizing(model, torchao.optim._AdamW(model.parameters()))
    plain = lambda it: it.dequantize() if hasattr(it, "int_data") else it  # noqa: E731
    return Job(job.state, lambda number: [plain(it) for it in job.step(number)])


def lora(quantization_config):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    base = transformers.LlamaForCausalLM(config)
    quantization_config(base.model)
    base.hf_quantizer = transformers.quantizers.quantizer_torchao.TorchAoHfQuantizer(
        transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig())
    )
    adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    model = peft.get_peft_model(base, adapters).train()
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad])

    def step(number):
        tokens = (batch(number, 2, 8) * 100).long() % 64
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return [loss, *optimizer.param_groups[0]["params"]]

    return Job({"model": model, "optimizer": optimizer, "config": config}, step)


JOBS = {"int8-training": int8_training}
for _name, _quantize in WEIGHTS.items():
    JOBS[_name] = functools.partial(inference, _quantize)
for _name in ("int8", "int4", "fp8", "nf4"):
    JOBS[f"LoRA-{_name}"] = functools.partial(lora, WEIGHTS[_name])
for _name in sorted(set(torchao.optim.__all__) - {"CPUOffloadOptimizer"}):  # That needs a GPU.
    _job = functools.partial(low_bit_optimizer, getattr(torchao.optim, _name))
    JOBS[_name] = functools.partial(_job, torch.float32)
    JOBS[f"{_name}-bfloat16"] = functools.partial(_job, torch.bfloat16, bf16_stochastic_round=True)
