"""The workloads of the benchmarks."""

import itertools

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import gradsync as gs

VOCABULARY, WIDTH, LENGTH = 1000, 128, 64


def mlp(sizes, activation=nn.ReLU):
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*((layer, activation()) for layer in layers[:-1])), layers[-1])


class Encoder(nn.Module):
    """Four transformer layers of width 128."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(4))
        )

    def forward(self, tokens):
        return self.layers(self.embed(tokens) + self.positions)


def language_model():
    return nn.Sequential(Encoder(), nn.Linear(WIDTH, VOCABULARY))


def next_token_loss(model, tokens):
    return cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())


def squared_error(model, x):
    return (model(x) - x).square().mean()


class Pooling(nn.Module):
    """The encoder, with attention pooling and two heads."""

    def __init__(self):
        super().__init__()
        self.encoder, self.score = Encoder(), nn.Linear(WIDTH, 1, bias=False)
        self.first, self.second = nn.Linear(WIDTH, 10), nn.Linear(WIDTH, 10)

    def forward(self, tokens, by_hand):
        e_ijk = self.encoder(tokens)
        a_ij = self.score(e_ijk).softmax(1)
        if by_hand:
            pooled, stopped = (a_ij * e_ijk).sum(1), (a_ij.detach() * e_ijk).sum(1)
        else:
            pooled = stopped = (gs.tag(a_ij, "a_ij") * e_ijk).sum(1)
        labels = tokens[:, 0] % 10
        return {
            "one": cross_entropy(self.first(pooled), labels),
            "two": cross_entropy(self.second(stopped), labels),
        }


class Tasks(nn.Module):
    """A trunk of four layers of width 512, and four heads of two layers."""

    def __init__(self):
        super().__init__()
        self.trunk, self.heads = mlp([512] * 5), nn.ModuleList(mlp([512, 512, 10]) for _ in range(4))

    def forward(self, x):
        features = self.trunk(x)
        targets = x[:, :10]
        return [
            (head(features) - (-1) ** i * targets).square().mean() for i, head in enumerate(self.heads)
        ], features


class LabelledTasks(nn.Module):
    """A trunk of four layers of width 256, and twelve classifiers. The label -1 means that there is none."""

    def __init__(self):
        super().__init__()
        self.trunk, self.heads = mlp([256] * 5), nn.ModuleList(nn.Linear(256, 10) for _ in range(12))

    def forward(self, x, labels):
        features = self.trunk(x)
        return [
            cross_entropy(head(features), own, ignore_index=-1, reduction="sum")
            for head, own in zip(self.heads, labels, strict=True)
        ]


def autograd_slope(f, x, *, has_aux=False):
    """`gs.penalties.input_grad`, as one writes it with plain autograd."""
    x = x if x.requires_grad else x.detach().requires_grad_()
    y, aux = f(x) if has_aux else (f(x), None)
    [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
    return (slope, aux) if has_aux else slope


def critic_loss(critic, batch, slope):
    real, fake, mix = batch
    penalty = (slope(critic, torch.lerp(fake, real, mix)).norm(dim=1) - 1).square().mean()
    return critic(fake).mean() - critic(real).mean() + 10 * penalty


def burgers_loss(field, batch, slope):
    inside, edge = batch

    def u(points):
        value = field(points)[:, 0]
        return value, value

    def u_x(points):
        first, value = slope(u, points, has_aux=True)
        return first[:, 0], (first, value)

    second, (first, value) = slope(u_x, inside, has_aux=True)
    residual = first[:, 1] + value * first[:, 0] - 0.01 / torch.pi * second[:, 0]
    return residual.square().mean() + (field(edge)[:, 0] + (torch.pi * edge[:, 0]).sin()).square().mean()
