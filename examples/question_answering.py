"""Fine-tune a pretrained Hugging Face model, unedited, to point at answers, with a start and an end loss.

    python examples/question_answering.py trained
    torchrun --standalone --nproc-per-node 2 examples/question_answering.py trained

It needs `transformers`, and downloads DistilBERT (270 MB), whose answer head starts out random. It learns six
questions by heart: that shows the gradients arriving, and says nothing of other questions. It saves the model
in the folder that it is given, and scores it again from there.
"""

import argparse

import torch
import torch.nn.functional as F
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import gradsync as gs

IGNORED = -100
FERRY = "The ferry leaves the north pier at seven and reaches the island two hours later."
BREAD = "The dough needs rye flour and salt, and it rests overnight in a cold cellar."
GARDEN = "Beans grow along the south wall of the garden, which is watered every Tuesday."
QUESTIONS = [
    ("Where does the ferry leave from?", FERRY, "the north pier"),
    ("How long is the crossing?", FERRY, "two hours"),
    ("What goes into the dough?", BREAD, "rye flour and salt"),
    ("Where does the dough rest?", BREAD, "a cold cellar"),
    ("What grows along the wall?", GARDEN, "Beans"),
    ("When is the garden watered?", GARDEN, "every Tuesday"),
]


def encode(tokenizer):
    """The tokenizer's `BatchEncoding`, and the first and last token of each answer."""
    questions, contexts, _ = zip(*QUESTIONS, strict=True)
    inputs = tokenizer(list(questions), list(contexts), padding=True, return_tensors="pt")
    spans = []
    for row, (_, context, answer) in enumerate(QUESTIONS):
        ends = context.index(answer), context.index(answer) + len(answer) - 1
        spans.append([inputs.char_to_token(row, char, sequence_index=1) for char in ends])
    return inputs, torch.tensor(spans)


def span_loss(logits, positions):
    total = F.cross_entropy(logits, positions, ignore_index=IGNORED, reduction="sum")
    return gs.Mean(total, (positions != IGNORED).sum())


def losses(model, batch):
    inputs, spans = batch
    output = model(**inputs)
    start, end = span_loss(output.start_logits, spans[:, 0]), span_loss(output.end_logits, spans[:, 1])
    return {"start": start, "end": end}, output


step = gs.value_and_grad(losses, weights={"start": 0.5, "end": 0.5}, has_aux=True)


@gs.evaluate
def score(model, batch):
    values, output = losses(model, batch)
    found = torch.stack([output.start_logits.argmax(1), output.end_logits.argmax(1)], dim=1)
    return values | {"exact": gs.Mean((found == batch[1]).all(1).sum(), len(found))}


def describe(scores):
    right = round(float(scores["exact"]) * len(QUESTIONS))
    return (
        f"{right} of {len(QUESTIONS)} answers, start loss {scores['start']:.6f}, end loss {scores['end']:.6f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", help="the folder for the trained model")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    world = gs.init()
    torch.manual_seed(world.rank)  # Each rank has its own dropout, and takes rank 0's answer head.
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = gs.broadcast(AutoModelForQuestionAnswering.from_pretrained(args.model).to(world.device).train())
    batch = gs.shard(tuple(x.to(world.device) for x in encode(tokenizer)))

    opt = gs.optimizer(torch.optim.AdamW, lr=args.lr, fused=True)
    opt_state = opt.init(model)
    for number in range(args.steps):
        (values, _), grads = step(model, batch)
        model, opt_state = opt.step(model, grads, opt_state, donate=True)
        if world.is_main:
            print(f"step {number:2}: start loss {values['start']:.3f}, end loss {values['end']:.3f}")

    if world.is_main:
        model.save_pretrained(args.output)
    trained = score(model.eval(), batch)  # This also makes the other ranks wait for the files.
    reloaded = score(AutoModelForQuestionAnswering.from_pretrained(args.output).to(world.device), batch)
    if world.is_main:
        print(f"trained: {describe(trained)}\nreloaded: {describe(reloaded)}")


if __name__ == "__main__":
    main()
