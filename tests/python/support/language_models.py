"""A small Llama, and the same with a mixture of experts. Few of their sizes divide by 2 or 3."""

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate

VOCABULARY, WIDTH, HEAD, HIDDEN, EXPERTS, LENGTH = 37, 20, 10, 13, 5, 4


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        angles = torch.outer(torch.arange(LENGTH), 100 ** -torch.linspace(0, 1, HEAD // 2))
        self.register_buffer("angles", angles, persistent=False)

    def rotated(self, heads):
        a, b = heads.chunk(2, -1)
        cos, sin = self.angles.cos(), self.angles.sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def forward(self, x):
        q, k, v = (
            it(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for it in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def own_experts(weights):
    """With a gradient that is contiguous on all ranks. If only some copy it, torch 2.11 hangs."""
    local = weights.to_local()
    return local.flatten().view_as(local)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / 5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / 5)

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        shares = scores * (scores >= scores.topk(2).values[..., -1:])
        if not isinstance(self.up, DTensor):
            return self.mixed(x, shares, self.up, self.down)
        mesh = self.up.device_mesh
        x, shares = (
            DTensor.from_local(it, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
            for it in (x, shares)
        )
        own = shares.chunk(mesh.size(), -1)[mesh.get_local_rank()]
        part = self.mixed(x, own, own_experts(self.up), own_experts(self.down))
        return DTensor.from_local(part, mesh, [Partial()]).full_tensor()

    @staticmethod
    def mixed(x, shares, up, down):
        hidden = F.silu(torch.einsum("btw,ewh->bteh", x, up))
        return torch.einsum("bteh,ehw,bte->btw", hidden, down, shares)


class Block(nn.Module):
    def __init__(self, feed_forward):
        super().__init__()
        self.first_norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.second_norm, self.feed_forward = nn.RMSNorm(WIDTH), feed_forward()

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.feed_forward(self.second_norm(x))


class LanguageModel(nn.Module):
    """A stage of a pipeline has None in place of what it lacks."""

    def __init__(self, feed_forward):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({str(it): Block(feed_forward) for it in range(2)})
        self.norm, self.output = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, x):
        for part in (self.embedding, *self.layers.values(), self.norm, self.output):
            x = x if part is None else part(x)
        return x


def tokens(step):
    return torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(step))


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
