"""Fine-tune DistilGPT2 on Python's help texts, with its parameters and optimizer state sharded.

    torchrun --standalone --nproc-per-node 2 examples/sharded_gpt2.py checkpoints --steps 20
    torchrun --standalone --nproc-per-node 2 examples/sharded_gpt2.py checkpoints --steps 40

The second command resumes from step 20, and ends with the same bits as one run of 40 steps. It may also use
another number of ranks. One loss predicts the next token, and the other keeps the predictions near those of
the original model. It needs `transformers`, downloads the model (350 MB), and writes checkpoints of 1 GB.
"""

import argparse
import copy
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradsync as gs

WEIGHTS = {"language": 1.0, "distillation": 0.5}
LEARNING_RATE = 5e-5


def read_rows(tokenizer, length):
    """What Python's `help` says about the language, as rows of `length` tokens."""
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    return tokens.unfold(0, length, length)


def make_batch(rows, number, size):
    """The global batch of a step. It depends on the step's number alone, so there is no loader to restore."""
    return rows[torch.randint(len(rows), (size,), generator=torch.Generator().manual_seed(number))]


def make_step(apply, apply_original):
    def losses(params, original, tokens):
        """Both models arrive as whole tensors, so nothing here knows of the sharding."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:].flatten()
        ours = apply(params, inputs, use_cache=False).logits.flatten(0, 1).log_softmax(1)
        theirs = apply_original(original, inputs, use_cache=False).logits.flatten(0, 1).log_softmax(1)
        totals = {
            "language": F.nll_loss(ours, targets, reduction="sum"),
            "distillation": F.kl_div(ours, theirs, reduction="sum", log_target=True),
        }
        return gs.Mean(totals, len(targets))

    return gs.value_and_grad(losses, weights=WEIGHTS, overlap=True)


def checkpoints_in(folder):
    """The complete checkpoints, oldest first. torch writes `.metadata` last."""
    return sorted(path.parent for path in folder.glob("step-*/.metadata"))


def save(run, folder, world):
    """Each rank writes its own shards. The older checkpoints go only once the new one is complete."""
    dcp.save(run, checkpoint_id=folder / f"step-{run['step']:08}")
    if world.is_main:
        for old in checkpoints_in(folder)[:-1]:
            shutil.rmtree(old)


def train(model, rows, folder, steps, batch_size, save_every):
    """Returns the sharded parameters and optimizer state, and the number of steps taken."""
    world = gs.init()
    model = gs.broadcast(model.to(world.device))
    original, apply_original = gs.functional(gs.distribute(copy.deepcopy(model).eval()))
    params, apply = gs.functional(gs.distribute(model.train()))
    step = make_step(apply, apply_original)
    opt = gs.optimizer(torch.optim.AdamW, lr=LEARNING_RATE, fused=True)

    run = {"params": params, "opt_state": opt.init(params), "step": 0}
    if saved := checkpoints_in(folder):
        dcp.load(run, checkpoint_id=saved[-1])
        if world.is_main:
            print(f"resuming from step {run['step']}", flush=True)

    with tqdm(initial=run["step"], total=steps, disable=not world.is_main) as bar:
        for number in range(run["step"], steps):
            # Each rank has its own dropout, and a resumed run draws what an unbroken one would.
            torch.manual_seed(number * world.size + world.rank)
            tokens = gs.shard(make_batch(rows, number, batch_size)).to(world.device)
            values, grads = step(run["params"], original, tokens)
            grads = gs.clip_by_global_norm(grads, 1.0)
            params, opt_state = opt.step(run["params"], grads, run["opt_state"], donate=True)
            run = {"params": params, "opt_state": opt_state, "step": number + 1}
            bar.set_postfix({name: f"{value:.3f}" for name, value in values.items()}, refresh=False)
            bar.update()
            if run["step"] % save_every == 0 or run["step"] == steps:
                save(run, folder, world)
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoints", type=Path, help="a folder that all ranks see; it keeps the latest one")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8, help="rows in a step, over all ranks")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--save-every", type=int, default=10)
    args = parser.parse_args()
    if args.batch_size < (ranks := gs.init().size):
        parser.error(f"--batch-size must be at least {ranks}, so that every rank has a row")
    rows = read_rows(AutoTokenizer.from_pretrained(args.model), args.length)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    train(model, rows, args.checkpoints, args.steps, args.batch_size, args.save_every)


if __name__ == "__main__":
    main()
