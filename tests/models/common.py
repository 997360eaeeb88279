"""What the tests of real models share."""

import copy

import torch

import gradsync as gs
from tests.reference import module_grads


def moved(model):
    """Parameters that differ from the module's, and a copy of the module that holds them."""
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    return {name: p.detach() for name, p in twin.named_parameters() if p.requires_grad}, twin


def on_route(route, model, params):
    """What to pass to a step for `model` with the values `params`, and a function that calls it on that."""
    if route == "tree":
        return params, gs.functional(model)[1]
    gs.assign_params(model, params)
    return model, lambda model, *args, **kwargs: model(*args, **kwargs)


def plain_grads(model, loss):
    loss.backward()
    return module_grads(model)
