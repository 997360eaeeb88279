"""`GradSyncStrategy` on two ranks, against plain autograd in one process."""

import csv

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsync as gs
from tests.integrations.common import (
    CLIP,
    ROWS,
    assert_trained_like,
    isolated,
    loss_of,
    make_loader,
    make_net,
    make_optimizer,
    one_process,
    overflowing_rows,
    spying,
)
from tests.jobs import results_of
from tests.reference import assert_exact, assert_same_bits, randn, refused

with isolated():
    import lightning as L
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.plugins import MixedPrecision

    from gradsync.integrations.lightning import GradSyncStrategy


class InOrder(L.LightningDataModule):
    """The sampler that Lightning adds by itself would shuffle."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def train_dataloader(self):
        sampler = torch.utils.data.DistributedSampler(self.rows, shuffle=False)
        return torch.utils.data.DataLoader(self.rows, 2, sampler=sampler)


@isolated()
def fit(module, rows=ROWS, *, strategy=None, ckpt_path=None, **options):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    options = {"max_epochs": 1, "devices": 2} | dict.fromkeys(quiet, False) | options
    trainer = L.Trainer(accelerator="cpu", strategy=strategy or GradSyncStrategy(), **options)
    trainer.fit(module, datamodule=InOrder(rows), ckpt_path=ckpt_path)
    return trainer


class Regression(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.norms = net, []
        self.unused = nn.Parameter(torch.ones(2, dtype=net[0].weight.dtype))

    def training_step(self, rows):
        return loss_of(self.net, rows)

    def on_after_backward(self):
        self.norms.append(gs.global_norm([x.grad for x in self.net.parameters()]).item())

    def configure_optimizers(self):
        return make_optimizer(self.parameters())


class Manual(Regression):
    """Runs `step(module, optimizer, rows)` as its training step."""

    def __init__(self, net, step):
        super().__init__(net)
        self.automatic_optimization, self._step = False, step

    def training_step(self, rows):
        self._step(self, self.optimizers(), rows)


def test_accumulation_and_clipping_with_one_sync_for_each_step(ranks):
    def job(world):
        module = Regression(make_net(seed=world.rank))
        with spying("sync_grads") as syncs, spying("all_gather") as checks:
            fit(module, ROWS[:20], accumulate_grad_batches=2, gradient_clip_val=CLIP)
        assert (syncs.call_count, checks.call_count) == (3, 0)
        assert module.unused.grad is None
        return module.net.state_dict(), module.norms[1::2]

    # The last step has one batch, which Lightning still divides by two.
    net, norms = make_net(), []
    optimizer = make_optimizer(net.parameters())
    for rows in ROWS[:20].split(8):
        optimizer.zero_grad()
        (loss_of(net, rows) * len(rows) / 8).backward()
        norms.append(nn.utils.clip_grad_norm_(net.parameters(), CLIP).item())
        optimizer.step()
    assert max(norms) > CLIP
    assert_trained_like(ranks(2, job), (net.state_dict(), norms[:2]))


def test_an_overflow_on_one_rank_skips_the_step_on_both(ranks):
    rows, good_batches = overflowing_rows()

    def job(world):
        module, scaler = Regression(make_net().float()), torch.amp.GradScaler("cpu", init_scale=64.0)
        precision = MixedPrecision("16-mixed", "cpu", scaler)
        fit(module, rows, plugins=[precision], accumulate_grad_batches=2, gradient_clip_val=CLIP)
        assert scaler.get_scale() == 32
        return module.net.state_dict()

    assert_trained_like(ranks(2, job), one_process(good_batches)[0], atol=1e-3)


def test_logging_saving_and_resuming(ranks, tmp_path):
    class Logged(Regression):
        def training_step(self, rows):
            self.log("target", rows[:, 3].mean(), sync_dist=True)
            return super().training_step(rows)

    def job(world):
        logger = CSVLogger(tmp_path, name="", version="")
        trainer = fit(Logged(make_net()), logger=logger, log_every_n_steps=1, gradient_clip_val=CLIP)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        resumed = Regression(make_net(seed=5))
        fit(resumed, ckpt_path=tmp_path / "last.ckpt", max_epochs=2, gradient_clip_val=CLIP)
        return resumed.net.state_dict()

    assert_trained_like(ranks(2, job), one_process(ROWS.split(4) * 2)[0])
    logged = [float(row["target"]) for row in csv.DictReader((tmp_path / "metrics.csv").read_text().split())]
    assert logged == pytest.approx([rows[:, 3].mean().item() for rows in ROWS.split(4)], abs=1e-6)


def make_gan(seed=0, *, batchnorm=False):
    generator = nn.Sequential(make_net(seed, batchnorm=batchnorm), nn.Linear(1, 3).double())
    return generator, make_net(seed + 10)


def gan_step(generator, critic, optimizers, rows, backward):
    """WGAN-GP. The generator's graph lives on through the critic's step, and the critic is clipped."""
    real, latent, mix = rows.split(3, 1)
    fake = generator(latent)
    between = torch.lerp(real, fake.detach(), mix.sigmoid()).requires_grad_()
    [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    optimizers[1].zero_grad()
    backward(critic(fake.detach()).mean() - critic(real).mean())
    backward(10 * (slope.norm(dim=1) - 1).square().mean())
    nn.utils.clip_grad_norm_(critic.parameters(), CLIP)
    optimizers[1].step()
    optimizers[0].zero_grad()
    backward(F.softplus(-critic(fake)).mean())
    optimizers[0].step()


class GAN(L.LightningModule):
    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic, self.automatic_optimization = generator, critic, False

    def training_step(self, rows):
        gan_step(self.generator, self.critic, self.optimizers(), rows, self.manual_backward)

    def configure_optimizers(self):
        return [make_optimizer(net.parameters()) for net in (self.generator, self.critic)]


GAN_ROWS = randn(12, 7, seed=2)


def test_a_gan_with_two_optimizers_and_a_gradient_penalty(ranks):
    def job(world):
        gan = GAN(*make_gan(seed=world.rank))
        fit(gan, GAN_ROWS)
        return gan.generator.state_dict(), gan.critic.state_dict()

    nets = make_gan()
    optimizers = [make_optimizer(net.parameters()) for net in nets]
    for rows in GAN_ROWS.split(4):
        gan_step(*nets, optimizers, rows, torch.Tensor.backward)
    assert_trained_like(ranks(2, job), tuple(net.state_dict() for net in nets))


def test_buffers_are_broadcast_only_when_the_generators_graph_is_done(ranks):
    def job(world):
        gan = GAN(*make_gan(batchnorm=True))
        fit(gan, GAN_ROWS)
        return gan.state_dict()

    assert_same_bits(ranks(2, job))


def test_buffers_are_rank_zeros_as_under_ddp(ranks):
    def job(world):
        strategies = {
            "ours": GradSyncStrategy(),
            "local": GradSyncStrategy(broadcast_buffers=False),
            "ddp": "ddp_find_unused_parameters_true",
        }
        modules = {name: Regression(make_net(batchnorm=True)) for name in strategies}
        for name, strategy in strategies.items():
            fit(modules[name], strategy=strategy, accumulate_grad_batches=2)
        return {name: module.net.state_dict() for name, module in modules.items()}

    first, second = ranks(2, job)
    assert_trained_like([first["ours"], second["ours"]], first["ddp"])
    assert not torch.equal(first["local"]["1.running_mean"], second["local"]["1.running_mean"])


def accumulated(module, optimizer, rows):
    optimizer.zero_grad()
    for row, is_last in zip(rows.split(1), [False, True], strict=True):
        with optimizer.toggle_model(sync_grad=is_last):
            module.manual_backward(loss_of(module.net, row) / 2)
    module.clip_gradients(optimizer, CLIP, "norm")
    optimizer.step()


def through_a_transform(module, optimizer, rows):
    params, apply = gs.functional(module.net)
    optimizer.zero_grad()
    gs.assign_grads(module.net, gs.grad(lambda p: loss_of(lambda x: apply(p, x), rows))(params))
    module.clip_gradients(optimizer, CLIP, "norm")
    optimizer.step()


@pytest.mark.parametrize(("step", "sync_count"), [(accumulated, 6), (through_a_transform, 0)])
def test_manual_steps(ranks, step, sync_count):
    def job(world):
        module = Manual(make_net(), step)
        with spying("sync_grads") as syncs:
            fit(module)
        assert syncs.call_count == sync_count
        return module.net.state_dict()

    assert_trained_like(ranks(2, job), one_process(ROWS.split(4))[0])


def plain_backward(module, optimizer, rows):
    loss_of(module.net, rows).backward()
    optimizer.optimizer.step()


def step_while_accumulating(module, optimizer, rows):
    module.manual_backward(loss_of(module.net, rows))
    with optimizer.toggle_model(sync_grad=False):
        module.manual_backward(loss_of(module.net, rows))
    optimizer.step()


@pytest.mark.parametrize("step", [plain_backward, step_while_accumulating])
def test_an_unsynced_step_is_an_error(ranks, step):
    def job(world):
        with pytest.raises(gs.ReplicaError, match=r"SGD stepped .* not synced.*manual_backward"):
            fit(Manual(make_net(), step), max_steps=1)

    ranks(2, job)


def test_one_rank_may_train_the_model_alone_afterwards(ranks):
    def job(world):
        module = Regression(make_net())
        fit(module, max_steps=1)
        optimizer = make_optimizer(module.parameters())
        for rows in make_loader() if world.is_main else []:
            optimizer.zero_grad()
            loss_of(module.net, rows).backward()
            optimizer.step()
        return gs.all_sum(1)

    assert ranks(2, job) == [2, 2]


def test_another_trainer_may_validate_the_model_in_the_middle_of_a_fit(ranks):
    class Validated(Regression):
        def validation_step(self, rows):
            loss_of(self.net, rows)

        def on_train_epoch_end(self):
            fitting = self.trainer
            other = L.Trainer(accelerator="cpu", devices=2, strategy=GradSyncStrategy(), barebones=True)
            other.validate(self, make_loader(), verbose=False)
            self.trainer = fitting

    def job(world):
        module = Validated(make_net())
        fit(module, max_epochs=2, gradient_clip_val=CLIP, limit_val_batches=0)
        return module.net.state_dict()

    assert_trained_like(ranks(2, job), one_process(ROWS.split(4) * 2)[0])


def test_a_world_of_one(ranks):
    def job(world):
        module = Regression(make_net())
        fit(module, devices=1, gradient_clip_val=CLIP)
        return module.net.state_dict()

    assert_exact(ranks(1, job)[0], one_process(ROWS.split(2))[0])


def test_lightning_starts_the_ranks_itself(jobs):
    def job(_):
        module = Regression(make_net())
        fit(module, strategy=GradSyncStrategy(start_method="fork"), gradient_clip_val=CLIP)
        return module.net.state_dict()

    [weights] = results_of(jobs(1, job, variables=lambda *_: {}, deadline=180))
    assert_exact(weights, one_process(ROWS.split(4))[0])


def test_the_wrappers_options_are_refused():
    with refused("'find_unused_parameters'", "Delete"):
        GradSyncStrategy(find_unused_parameters=True, start_method="spawn")
