"""Small models under DeepSpeed on a CPU, and what a live engine says of its own state."""

import os
from dataclasses import dataclass, field

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed import utils
from torch import nn
from torch.distributed.fsdp import fully_shard

import torchcairn as tc

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks for a fast one.
MOMENTS = "exp_avg", "exp_avg_sq"


class Odd(nn.Module):
    """Ties, a frozen layer, buffers, a scalar, and sizes that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(37, 7), nn.Linear(7, 37, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen, self.mix = nn.Linear(7, 7).requires_grad_(False), nn.Conv1d(7, 7, 3, padding=1)
        self.scale = nn.Parameter(torch.rand(()))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        self.calls += 1
        hidden = self.mix(self.frozen(self.embedding(tokens)).mT).mT * self.scale
        return nn.functional.cross_entropy(self.head(hidden).float().mT, tokens.roll(1, 1))


def new_llama(**settings):
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes | settings)
    return transformers.LlamaForCausalLM(config)


def batch_at(step):
    return torch.randint(37, (2, 9), generator=torch.Generator().manual_seed(step))


def join_ranks():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {"LOCAL_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def config_of(stage, precision="fp32", **zero):
    small = {"stage3_param_persistence_threshold": 10, "sub_group_size": 150} if stage == 3 else {}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000} | small | zero,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 18, "loss_scale_window": 3},
    }


@dataclass
class Job:
    """A stage of ZeRO, or else "fsdp" or "plain"."""

    stage: object
    precision: str = "fp32"
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    make: object = Odd

    def start(self, seed):
        torch.manual_seed(seed)
        self.module = self.model = self.make()
        if self.stage == "fsdp":
            fully_shard(self.module)
        named = dict(self.module.named_parameters())
        groups = [
            {"params": [it for it in named.values() if it.dim() > 1]},
            {"params": [it for it in named.values() if it.dim() <= 1], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(groups, 1e-2 * (1 + seed))
        if not self.is_zero:
            return self
        join_ranks()
        scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 20}}
        config = config_of(self.stage, self.precision, **self.zero) | {"scheduler": scheduler}
        self.given_optimizer = None if "optimizer" in self.config else self.optimizer
        self.model, self.optimizer, _, _ = deepspeed.initialize(
            model=self.module,
            optimizer=self.given_optimizer,
            model_parameters=groups,
            config=config | self.config,
        )
        return self

    @property
    def is_zero(self):
        return isinstance(self.stage, int)

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def train(self, steps):
        losses = []
        for tokens in map(batch_at, steps):
            is_odd = isinstance(self.module, Odd)
            loss = self.model(tokens) if is_odd else self.model(tokens, labels=tokens).loss
            if self.is_zero:
                self.model.backward(loss)
                self.model.step()
            else:
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def seen(self):
        """Weights in full precision and moments, as lists, by the library's own means."""
        if hasattr(self.optimizer, "_relink_hp_params_optimizer_state"):
            self.optimizer._relink_hp_params_optimizer_state()
        found = {
            name: it.tolist() for name, it in self.module.named_buffers() if "inv_" not in name
        }
        for name, it in self.module.named_parameters():
            if self.is_zero:
                with deepspeed.zero.GatheredParameters(it):
                    parts = [it.detach().clone()]
                if it.requires_grad:
                    masters = utils.safe_get_full_fp32_param(it)
                    assert torch.equal(masters.to(it.dtype), parts[0]), name
                    parts = [
                        masters,
                        *(utils.safe_get_full_optimizer_state(it, at) for at in MOMENTS),
                    ]
            else:
                parts = [it, *(self.optimizer.state[it][at] for at in MOMENTS if it.requires_grad)]
                parts = [part.full_tensor() if self.stage == "fsdp" else part for part in parts]
            found[name] = [part.tolist() for part in parts]
        return found

    def counters(self):
        scaler = vars(getattr(self.optimizer, "loss_scaler", self))
        return {
            "engine": (
                self.model.global_steps,
                self.model.global_samples,
                self.model.skipped_steps,
            ),
            "scale": [scaler.get(it) for it in ("cur_scale", "cur_iter", "last_overflow_iter")],
            "rates": [it["lr"] for it in self.optimizer.param_groups],
            "scheduler": self.model.lr_scheduler.state_dict(),
        }


def train_and_save(_, job, path, by_deepspeed=False):
    job.start(0).train(range(6))
    job.model.save_checkpoint(path) if by_deepspeed else tc.save(path, job.state)
    return job.seen(), job.is_zero and job.counters(), job.train(range(6, 10))


def restore_and_train(_, job, path, options=None):
    tc.restore(path, job.start(1).state, **options or {})
    return job.seen(), job.is_zero and job.counters(), job.train(range(6, 10))
