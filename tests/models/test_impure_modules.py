"""Other people's modules, with default options and no edits, equal one process, as modules and as trees."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsync as gs
from tests.reference import randn

RATE = 0.05


def check(ranks, make, loss, batches, atol=1e-10, dtype=torch.float64):
    """Train for a step on each batch, on two ranks and in one process. `make` builds the same on each."""

    def build():
        torch.manual_seed(0)
        return make().to(dtype)

    def as_module(world):
        model, step, opt = build(), gs.grad(loss), gs.optimizer(torch.optim.SGD, lr=RATE)
        opt_state = opt.init(model)
        for x in batches:
            model, opt_state = opt.step(model, step(model, gs.shard(x)), opt_state)
        return model.state_dict()

    def as_tree(world):
        model = build()
        params, state, apply = gs.functional_with_state(model)
        step = gs.grad(lambda p, s, x: apply.call(p, s, lambda m: loss(m, x)), has_state=True)
        opt = gs.optimizer(torch.optim.SGD, lr=RATE)
        opt_state = opt.init(params)
        for x in batches:
            grads, state = step(params, state, gs.shard(x))
            params, opt_state = opt.step(params, grads, opt_state)
        gs.assign_params(model, params, state)
        return model.state_dict()

    model = build()
    start, opt = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=RATE)
    for x in batches:
        opt.zero_grad()
        loss(model, x).backward()
        opt.step()
    trained = [name for name, x in model.named_parameters() if x.requires_grad]
    assert all(not torch.equal(start[name], model.state_dict()[name]) for name in trained)
    for work in (as_module, as_tree):
        torch.testing.assert_close(ranks(2, work), [model.state_dict()] * 2, rtol=1e-9, atol=atol)


@pytest.mark.parametrize("reference_first", [False, True])
def test_lora_with_its_adapter_disabled_for_the_reference(ranks, reference_first):
    def make():
        import peft

        base = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4))
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "2"]))

    def loss(model, x):
        policy = None if reference_first else model(x)
        with torch.no_grad(), model.disable_adapter():
            reference = model(x)
        policy = model(x) if reference_first else policy
        return F.mse_loss(policy, reference) + policy.logsumexp(1).mean()

    check(ranks, make, loss, randn(3, 4, 3))


def test_a_force_field(ranks):
    class ForceField(nn.Sequential):
        def forward(self, positions):
            positions.requires_grad_()
            energy = super().forward(positions)
            return energy, -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]

    def loss(model, x):
        energy, forces = model(x)
        return energy.square().mean() + F.mse_loss(forces, x.detach().sin())

    batches = [randn(4, 3) for _ in range(2)]
    check(ranks, lambda: ForceField(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 1)), loss, batches)


def test_the_adjoint_of_a_neural_ode(ranks):
    class Dynamics(nn.Sequential):
        def forward(self, time, y):
            return super().forward(y) * time.cos()

    def loss(model, x):
        from torchdiffeq import odeint_adjoint

        times = torch.tensor([0.0, 1.0], dtype=x.dtype)
        return odeint_adjoint(model, x, times, method="rk4", options={"step_size": 0.25})[1].square().mean()

    check(ranks, lambda: Dynamics(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3)), loss, randn(2, 4, 3))


def test_a_deep_equilibrium_layer(ranks):
    def fixed_point(f, z):
        for _ in range(20):
            z = f(z)
        return z

    class Equilibrium(nn.Linear):
        def f(self, z, x):
            return (super().forward(z) / 2 + x).tanh()

        def forward(self, x):
            with torch.no_grad():
                z = fixed_point(lambda z: self.f(z, x), torch.zeros_like(x))
            z = self.f(z, x)
            start = z.detach().requires_grad_()
            end = self.f(start, x)

            def implicit(grad):
                return fixed_point(
                    lambda g: torch.autograd.grad(end, start, g, retain_graph=True)[0] + grad, grad
                )

            z.register_hook(implicit)
            return z

    def make():
        return nn.Sequential(nn.Linear(3, 3), Equilibrium(3, 3))

    check(ranks, make, lambda model, x: model(x).square().mean(), randn(2, 4, 3))


def test_a_vector_quantizer_that_syncs_its_own_codebook(ranks):
    def make():
        from vector_quantize_pytorch import VectorQuantize

        return nn.ModuleList([nn.Linear(3, 4), VectorQuantize(dim=4, codebook_size=5), nn.Linear(4, 3)])

    def loss(model, x):
        codes, _, commitment = model[1](model[0](x))
        return F.mse_loss(model[2](codes), x) + commitment

    check(ranks, make, loss, torch.randn(3, 4, 6, 3), atol=1e-5, dtype=torch.float32)  # It casts to float32.


def test_bloom_with_gradient_checkpointing(ranks):
    def make():
        import transformers

        config = transformers.BloomConfig(vocab_size=11, hidden_size=8, n_layer=2, n_head=2, use_cache=False)
        model = transformers.BloomForCausalLM(config)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`gradient_checkpointing_enable` is deprecated")
            model.gradient_checkpointing_enable()
        return model

    def loss(model, tokens):
        return model(tokens, labels=tokens).loss

    check(ranks, make, loss, torch.randint(11, (2, 4, 5)), atol=1e-6)  # Its softmax and loss are in float32.
