"""Fine-tune a Llama-shaped model that no rank holds whole, with a preference loss and a language loss.

    torchrun --standalone --nproc-per-node 4 examples/sharded_llama.py run
    torchrun --standalone --nproc-per-node 3 examples/sharded_llama.py run

Kill the first command at any time. The second resumes from its last save, on another number of ranks, and
ends by writing `run/exported`, which `from_pretrained` opens. The data are Python's help texts: the model
learns to predict them, and to prefer a passage's true continuation to another's. It needs
`transformers` (tried with 5.27), downloads SmolLM2 (270 MB), and writes checkpoints of 1.6 GB.
"""

import argparse
import resource
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import gradsync as gs

WEIGHTS = {"preference": 0.5, "language": 1.0}
LEARNING_RATE = 5e-5


def read_rows(tokenizer, length):
    """What Python's `help` says about the language, as rows of `length` tokens."""
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    return tokens.unfold(0, length, length)


def make_batch(rows, number, size):
    """A step's pairs, whose rows share their first half. They depend on the step's number alone."""
    chosen, other = rows[torch.randint(len(rows), (2, size), generator=torch.Generator().manual_seed(number))]
    half = rows.shape[1] // 2
    return chosen, torch.cat([chosen[:, :half], other[:, half:]], 1)


def losses(model, chosen, rejected):
    """Both kinds of row share one forward pass, since a second one would gather every block again."""
    tokens = torch.cat([chosen, rejected])
    logits = model(tokens[:, :-1], use_cache=False).logits
    surprise = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    good, bad = surprise.view(2, len(chosen), -1)
    margin = (bad - good)[:, chosen.shape[1] // 2 - 1 :].mean(1)
    return {
        "preference": gs.Mean(F.softplus(-margin).sum(), len(margin)),
        "language": gs.Mean(good.sum(), good.numel()),
    }


def clip_in_place(grads, max_norm):
    """`gs.clip_by_global_norm` would make a second gradient."""
    factor = (max_norm / (gs.global_norm(grads) + 1e-6)).clamp(max=1)
    for grad in grads.values():
        grad.to_local().mul_(factor)


def build(source):
    """The model on the meta device, of which each rank will allocate only its shards."""
    config = AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # No file has its frequencies.
    model.activation_checkpointing_enable()
    return gs.distribute(model, blocks=(type(model.model.layers[0]), torch.nn.Embedding))


def train(model, source, rows, folder, steps, batch_size, save_every):
    """Fill the model from `source`, or from the last save in `folder`, and train it up to step `steps`."""
    world, checkpoint = gs.init(), folder / "checkpoint"
    step = gs.value_and_grad(losses, weights=WEIGHTS)
    opt = gs.optimizer(torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
    run = {"model": model, "opt_state": opt.init(model), "step": 0}
    if checkpoint.exists():
        run = gs.load(checkpoint, run, donate=True)
    else:
        gs.load(source, model)

    for number in range(run["step"], steps):
        chosen, rejected = gs.shard(make_batch(rows, number, batch_size))
        values, grads = step(model, chosen.to(world.device), rejected.to(world.device))
        clip_in_place(grads, 1.0)
        _, run["opt_state"] = opt.step(model, grads, run["opt_state"], donate=True)
        del grads  # Or they would live through the next step.
        run["step"] = number + 1
        if world.is_main:
            print(f"step {run['step']}:", *(f"{name} {x:.3f}" for name, x in values.items()), flush=True)
        if run["step"] % save_every == 0 or run["step"] == steps:
            gs.save(checkpoint, run)


def export(model, folder):
    with gs.gathered(model):
        if gs.init().is_main:
            model.save_pretrained(folder)


def peak_bytes(device):
    """The most memory that any rank has had in use."""
    if device.type == "cuda":
        own = torch.cuda.max_memory_allocated()
    else:
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return int(gs.all_gather(torch.tensor([own])).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoint and the export; all ranks must see it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4, help="pairs in a step, over all ranks")
    parser.add_argument("--length", type=int, default=32, help="tokens in a row")
    parser.add_argument("--save-every", type=int, default=5)
    args, world = parser.parse_args(), gs.init()
    if args.batch_size < world.size:
        parser.error(f"--batch-size must be at least {world.size}, so that every rank has a pair")
    source = args.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(source)
    rows, model = read_rows(tokenizer, args.length), build(source)

    before = peak_bytes(world.device)  # The model has no memory yet, so this is what Python and torch take.
    train(model, source, rows, args.folder, args.steps, args.batch_size, args.save_every)
    added, whole = peak_bytes(world.device) - before, 2 * sum(x.nbytes for x in model.parameters())
    export(model, args.folder / "exported")
    if world.is_main:
        tokenizer.save_pretrained(args.folder / "exported")
        print(f"A rank's peak memory grew by {added / 1e6:.0f} MB, from {before / 1e6:.0f} MB.")
        print(f"The whole model with its gradient takes {whole / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
