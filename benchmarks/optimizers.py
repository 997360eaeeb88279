"""The optimizer's step alone: AdamW on bfloat16 parameters, against torch's on float32 ones."""

import models
import torch

import gradsync as gs


def in_bfloat16(device, size, fused):
    """Both sides write in place. What they report is the first moment, which is the same in float32."""
    layers, width = size
    model = gs.broadcast(models.mlp([width] * (layers + 1)).to(device, torch.bfloat16))
    params = {name: x.detach().clone() for name, x in model.named_parameters()}
    grads = {name: torch.randn_like(x) for name, x in params.items()}
    opt = gs.optimizer(torch.optim.AdamW, lr=1e-4, fused=fused)
    loop = {"params": params, "state": opt.init(params)}

    def ours():
        loop["params"], loop["state"] = opt.step(loop["params"], grads, loop["state"], donate=True)

    named = dict(model.float().named_parameters())
    for name, x in named.items():
        x.grad = grads[name].float()
    adamw = torch.optim.AdamW(named.values(), lr=1e-4, fused=fused)
    return (
        (ours, lambda: {name: state["exp_avg"] for name, state in loop["state"].items()}),
        (lambda: adamw.step(), lambda: {name: adamw.state[x]["exp_avg"] for name, x in named.items()}),
    )
