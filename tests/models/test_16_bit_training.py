"""A small Llama that was loaded in 16 bits learns as it does in float32. Run this file for its curves."""

import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import gradsync as gs

RUNS = {
    "float32": (torch.float32, True),
    "bfloat16": (torch.bfloat16, True),
    "bfloat16, precise=False": (torch.bfloat16, False),
}


def curves(folder, steps):
    """For each run, the loss after each quarter of the steps, and the share of the weights that moved."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tokens, results = torch.arange(64).view(4, 16), {}
    for name, (dtype, precise) in RUNS.items():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        start, apply = gs.functional(model)
        step = gs.value_and_grad(
            lambda p, apply=apply: apply(p, tokens, labels=tokens).loss, engine="autograd"
        )
        opt = gs.optimizer(torch.optim.AdamW, lr=2e-5, precise=precise)
        params, state, losses = start, opt.init(start), []
        for _ in range(steps + 1):
            loss, grads = step(params)
            params, state = opt.step(params, grads, state)
            losses.append(float(loss))
        moved = torch.cat([(params[path] != x).flatten() for path, x in start.items()]).float().mean()
        results[name] = torch.tensor(losses[:: steps // 4]), float(moved)
    return results


def test_the_bfloat16_loss_follows_the_float32_one(tmp_path):
    (full, _), (half, moved), (rounded, moved_if_rounded) = curves(tmp_path, 100).values()
    fall = full[0] - full[-1]
    assert fall > 0.05
    assert (half - full).abs().max() < fall / 20
    assert rounded[0] - rounded[-1] < fall / 2
    assert moved > 0.9 > 0.5 > moved_if_rounded


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, (losses, moved) in curves(folder, 200).items():
            print(name, *(f"{loss:.3f}" for loss in losses), f"{moved:.0%}", sep=" | ")
