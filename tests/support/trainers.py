"""Runs of the real Trainer, Accelerate's FSDP checkpoints, and Lightning."""

import os
from types import SimpleNamespace

import torch

from tests.support import training

ROWS = [{"input_ids": ids, "labels": ids} for ids in training.IDS]


def with_trainer(model, folder):
    """Saves steps 1 to 4 and more, of which 2 is the best."""
    from transformers import Trainer, TrainingArguments

    scores = iter([0.1, 0.9, 0.5, 0.2])
    settings = {"max_steps": 4, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps"}
    settings |= {"metric_for_best_model": "score", "learning_rate": 1e-2, "disable_tqdm": True}
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], **settings)
    data = {"train_dataset": ROWS, "eval_dataset": ROWS}
    Trainer(model, arguments, **data, compute_metrics=lambda _: {"score": next(scores)}).train()


def with_accelerate(rank, folder, resume_from=None):
    """Saves and loads as Trainer does under FSDP, which itself runs that only on accelerators."""
    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.utils import fsdp_utils

    os.environ |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": os.environ["WORLD_SIZE"]}
    PartialState(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    accelerator = SimpleNamespace(wait_for_everyone=torch.distributed.barrier, is_fsdp2=True)
    model = training.sharded(training.llama(seed=5 if resume_from else 0))
    optimizer = training.adamw(model)
    if resume_from:
        fsdp_utils.load_fsdp_model(plugin, accelerator, model, resume_from)
        fsdp_utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model, resume_from)
        torch.testing.assert_close(
            training.steps(model, optimizer, 3), torch.load(folder / "losses")
        )
        return
    training.steps(model, optimizer, 2)
    fsdp_utils.save_fsdp_model(plugin, accelerator, model, step := folder / "checkpoint-2")
    fsdp_utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, step)
    torch.save(torch.get_rng_state(), step / f"rng_state_{rank}.pth")
    losses = training.steps(model, optimizer, 3)
    if rank == 0:
        torch.save({"last_epoch": 2}, step / "scheduler.pt")
        (step / "trainer_state.json").write_text('{"global_step": 2}')
        torch.save(losses, folder / "losses")


def with_lightning(rank, folder, resume_from=None):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import ModelParallelStrategy

    losses = {}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = training.llama(seed=5 if resume_from else 0)

        def configure_model(self):
            training.sharded(self.model, self.device_mesh["data_parallel"])

        def training_step(self, batch):
            loss = self.model(training.IDS, labels=training.IDS).loss
            losses[self.global_step] = loss.item()
            return loss

        def configure_optimizers(self):
            return training.adamw(self)

    count = int(os.environ["WORLD_SIZE"])
    saving = ModelCheckpoint(folder / "checkpoints", every_n_train_steps=2, save_top_k=-1)
    lightning.Trainer(
        accelerator="cpu",
        devices=count,
        strategy=ModelParallelStrategy(count, 1),
        max_steps=4,
        logger=False,
        callbacks=[] if resume_from else [saving],
        enable_checkpointing=not resume_from,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(range(99)), ckpt_path=resume_from)
    if resume_from:
        torch.testing.assert_close(losses, {s: torch.load(folder / "losses")[s] for s in (2, 3)})
    elif rank == 0:
        torch.save(losses, folder / "losses")
