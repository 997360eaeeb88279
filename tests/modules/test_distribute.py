"""Distributed modules outside a step: the meta device, `init`, blocks, `gs.gathered` and pickling."""

import copy
import io
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gradsync as gs
from gradsync._tree.blocks import blocks_of
from tests.reference import refused

TOKENS = torch.arange(12).view(4, 3) % 7


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x + self.gain * self.inner(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.layers = nn.ModuleList([Block(), nn.Identity(), Block()])
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("order", torch.arange(4).flip(0), persistent=False)
        self.scale = torch.full((4,), 0.5)

    def forward(self, tokens):
        x = self.embed(tokens)[..., self.order] * self.scale
        for layer in self.layers:
            x = layer(x)
        return self.head(x).logsumexp(-1).mean()


def init(sub):
    """It writes in place, through `.data`, by assignment, and to the weights of a child."""
    if hasattr(sub, "reset_parameters"):
        sub.reset_parameters()
    if isinstance(sub, Block):
        sub.gain.data = torch.rand(())
        sub.inner[2].weight.data[1:].mul_(0.1)
    if isinstance(sub, Net):
        sub.order.copy_(torch.randperm(4))
        sub.scale = torch.rand(4)


def on_meta(make=Net):
    with torch.device("meta"):
        return make()


@pytest.mark.parametrize("shape", [(1,), (3,), (2, 2)], ids=str)
def test_init_gives_what_one_process_gets_from_rank_0s_seed(ranks, shape):
    def work(world):
        model = on_meta()
        torch.manual_seed(world.rank % 2)
        gs.distribute(model, init=init, mesh=init_device_mesh("cpu", shape))
        next_number = torch.rand(())
        assert model.head.weight is model.embed.weight
        assert all(isinstance(x, DTensor) for x in model.parameters())
        with gs.gathered(model), torch.no_grad():
            results = copy.deepcopy(model.state_dict()), model(TOKENS)
        params, apply = gs.functional(model)
        return results, gs.replicate(gs.grad(apply)(params, TOKENS)), next_number

    found, model = ranks(torch.Size(shape).numel(), work), Net()
    torch.manual_seed(0)
    with torch.no_grad():
        model.apply(init)
    numbers = [torch.rand(()), torch.rand((), generator=torch.Generator().manual_seed(1))]
    model(TOKENS).backward()
    for rank, (results, grads, number) in enumerate(found):
        assert_close(results, (model.state_dict(), model(TOKENS)), rtol=0, atol=0)
        assert_close(grads, {name: x.grad for name, x in model.named_parameters() if x.requires_grad})
        assert number == numbers[rank % 2]


class PeakBytes(TorchDispatchMode):
    """The most memory that the results of operators have held at one time."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            storage = result.untyped_storage()
            self.storages[torch.multiprocessing.reductions.StorageWeakRef(storage)] = storage.nbytes()
            self.storages = {ref: size for ref, size in self.storages.items() if not ref.expired()}
            self.peak = max(self.peak, sum(self.storages.values()))
        return result


def test_a_rank_holds_its_shards_and_one_layer(ranks):
    def work(world):
        model = on_meta(lambda: nn.Sequential(*[nn.Linear(200, 200) for _ in range(16)]))
        model[:8].requires_grad_(False)
        with PeakBytes() as memory:
            gs.distribute(model, init=init)
        return memory.peak / sum(x.numel() * 4 for x in model.parameters())

    assert all(1 / 4 <= share < 1 / 4 + 2 / 16 for share in ranks(4, work))


def test_what_nothing_has_filled_cannot_be_used(ranks):
    def work(world):
        model = gs.distribute(on_meta()).double()
        twin = copy.deepcopy(model)
        assert twin.embed.weight.dtype == torch.float64
        assert twin.embed.weight.device == twin.order.device == world.device
        gs.optimizer(torch.optim.AdamW).init(dict(model.layers.named_parameters()))
        for use in (gs.replicate, gs.check_replicas, lambda model: gs.gathered(model).__enter__()):
            with refused("meta device", "gs.load", "init="):
                use(twin)
        params, apply = gs.functional(model.layers[0])
        with refused("layers.0.", "meta device"):
            gs.grad(apply)(params, torch.ones(4))

    def without_buffers(world):
        model = gs.distribute(on_meta(), init=lambda sub: isinstance(sub, Net) or init(sub))
        with gs.gathered(model), refused("'order'", "non-persistent"):
            model(TOKENS)
        with refused("only a part of 'weight'"):
            gs.distribute(on_meta(lambda: nn.Embedding(3, 2)), init=lambda sub: sub.weight[0].zero_())
        with refused("new parameter to 'bias'"):
            gs.distribute(nn.Linear(3, 2), init=lambda sub: setattr(sub, "bias", nn.Parameter(torch.ones(2))))
        random.seed(world.rank)
        with pytest.raises(gs.ReplicaError, match="'weight'"):
            gs.distribute(nn.Embedding(3, 2), init=lambda sub: sub.weight.fill_(random.random()))
        with pytest.raises(gs.ReplicaError, match="'weight'"):
            gs.distribute(on_meta(lambda: nn.Embedding(3 + world.rank, 2)))

    ranks(2, work)
    ranks(2, without_buffers)


def test_blocks():
    def names(model=None, **options):
        return [name for name, _ in blocks_of(gs.distribute(model or Net(), **options))]

    assert names() == names(blocks=Block) == ["layers.0", "layers.2"]
    assert names(blocks=[nn.Embedding, nn.Sequential]) == ["embed", "layers.0.inner", "layers.2.inner"]
    assert names(blocks=lambda sub: isinstance(sub, nn.Embedding)) == ["embed"]
    assert names(gs.distribute(Net()), blocks=()) == []
    assert names(nn.Sequential(twice := nn.Linear(2, 2), nn.Tanh(), twice)) == ["0"]
    model = copy.deepcopy(gs.distribute(Net()))
    assert blocks_of(nn.ModuleDict({"net": model}))[1] == ("net.layers.2", model.layers[2])
    assert blocks_of(gs.replicate(model)) == []
    for bad in (nn.Conv1d, "Block", [model.layers[0]], model.layers):
        with refused("blocks", "()"):
            names(blocks=bad)
    with refused("for a module"):
        gs.distribute({"w": torch.ones(2)}, init=init)


def test_a_module_is_whole_only_inside_gathered(ranks):
    plain = Net()

    def work(world):
        model = gs.distribute(copy.deepcopy(plain))
        parameters = list(model.parameters())
        for call in (lambda: model(TOKENS), lambda: torch.ones(7) @ model.embed.weight.T.float().T):
            with refused("gs.gathered"):
                call()
        with torch.inference_mode(), gs.gathered(model), gs.gathered(model.head):
            for _ in range(world.rank):
                assert torch.equal(model(TOKENS), plain(TOKENS))
        for change in (lambda: model.head.bias.data.add_(1), lambda: model(TOKENS).backward()):
            with refused("inside gs.gathered", "gs.replicate"), gs.gathered(model):
                change()
        with pytest.raises(KeyError), gs.gathered(model):
            raise KeyError
        assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
        assert not any(sub._forward_pre_hooks or "forward" in vars(sub) for sub in model.modules())
        return gs.replicate(model).state_dict()

    assert_close(ranks(3, work), [plain.state_dict()] * 3, rtol=0, atol=0)


def test_llama_from_the_meta_device_generates_and_exports(ranks, tmp_path):
    def work(world):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=11, tie_word_embeddings=True, initializer_range=1.0, **sizes)
        model = on_meta(lambda: LlamaForCausalLM(config))
        gs.distribute(model, init=model._init_weights)
        prompt, options = torch.tensor([[3, 4, 5]]), {"min_new_tokens": 3, "max_new_tokens": 3 + world.rank}
        with refused("gs.gathered"):
            model.generate(prompt, **options)
        with gs.gathered(model):
            tokens, logits = model.generate(prompt, **options), model(prompt).logits
            if world.is_main:
                model.save_pretrained(tmp_path)
        torch.distributed.barrier()
        exported = LlamaForCausalLM.from_pretrained(tmp_path)
        assert torch.equal(tokens, exported.generate(prompt, **options))
        assert_close(logits, exported(prompt).logits)

    ranks(2, work)


@pytest.mark.parametrize("has_mesh", [False, True])
def test_a_save_that_would_keep_only_some_rows_is_refused(ranks, tmp_path, has_mesh):
    def work(world):
        model = gs.distribute(nn.Linear(3, 5), mesh=init_device_mesh("cpu", (2,)) if has_mesh else None)
        params, apply = gs.functional(model)
        grads = gs.grad(lambda params: apply(params, torch.ones(3)).sum())(params)
        opt, torch_opt = gs.optimizer(torch.optim.AdamW), torch.optim.AdamW(model.parameters())
        gs.assign_grads(model, grads)
        torch_opt.step()
        stepped, state = opt.step(params, grads, opt.init(params))
        gs.assign_params(model, stepped)
        for sharded in (model, model.state_dict(), params, grads, stepped, state, torch_opt.state_dict()):
            with refused("gs.save", "gs.replicate"):
                torch.save(copy.deepcopy(sharded), io.BytesIO())
        saving = (dcp.async_save if has_mesh else dcp.save)(model.state_dict(), checkpoint_id=tmp_path)
        if has_mesh:
            saving.result()
        other = gs.distribute(nn.Linear(3, 5))
        dcp.load(other.state_dict(), checkpoint_id=tmp_path)
        assert_close(gs.replicate(other).state_dict(), gs.replicate(copy.deepcopy(model)).state_dict())

    ranks(2, work)


def test_a_world_of_one_has_all_rows_and_may_save_them():
    model = gs.distribute(nn.Linear(3, 5))
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert_close(gs.replicate(torch.load(file)), gs.replicate(model).state_dict())


def test_an_edit_of_a_distributed_parameter_holds_or_is_an_error(ranks):
    def halve(weight):
        weight.data = weight.data * 0.5

    def job(world):
        whole = gs.broadcast(nn.Linear(3, 5))
        model = gs.distribute(copy.deepcopy(whole))
        for edit in (halve, nn.init.normal_, nn.init.xavier_uniform_, lambda x: x.data[:, 0].zero_()):
            for module in (whole, model):
                torch.manual_seed(0)
                edit(module.weight)
            assert_close(model.weight.full_tensor(), whole.weight)
        with refused("rows", "gs.gathered"):
            model.weight.data[0].zero_()
        with refused("rows", "gs.gathered"):
            model.weight.data[1:3] = 0
        with refused("`.data`"):
            model.weight.data = model.weight.data.double()
        with gs.gathered(model):
            model.bias.requires_grad_(False)
        assert model.weight.requires_grad
        assert not model.bias.requires_grad

    ranks(2, job)
