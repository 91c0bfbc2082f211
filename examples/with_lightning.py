"""Lightning, pinned and live, resumed in mid-epoch. `--devices 2` uses two CPU processes."""

import argparse

import lightning
import torch
from torch import nn

import loadtune

SAMPLES, CHECKPOINT = 256, "third_batch.ckpt"


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
        self.seen = []

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        self.seen += batch[0][:, 0].tolist()
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Points(lightning.LightningDataModule):
    tuned = None

    def setup(self, stage):
        points = torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(0))
        self.dataset = torch.utils.data.TensorDataset(points, torch.arange(SAMPLES) % 2)

    def train_dataloader(self):
        # With config=None, the loader tunes itself during training.
        return loadtune.DataLoader(self.dataset, batch_size=16, shuffle=True, config=self.tuned)


class SaveAtThirdBatch(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            trainer.save_checkpoint(CHECKPOINT)


def trainer_for(devices, **extra):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(
        max_epochs=2, accelerator="cpu", devices=devices, **dict.fromkeys(quiet, False), **extra
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    devices = parser.parse_args().devices
    for pinned in (True, False):
        model, data = Classifier(), Points()
        if pinned:
            data.tuned = loadtune.autotune(data, model=model, epochs=2)
        first = trainer_for(devices, callbacks=SaveAtThirdBatch())
        first.fit(model, data)
        # The checkpoint holds the loader's place, so this fit goes on at the fourth batch.
        whole, model.seen, trainer = model.seen, [], trainer_for(devices)
        trainer.fit(model, data, ckpt_path=CHECKPOINT)
        loader = trainer.train_dataloader
        assert isinstance(loader, loadtune.DataLoader) and loader.config == data.tuned
        rest_of_epoch = whole[3 * 16 : SAMPLES // devices]
        assert model.seen[: len(rest_of_epoch)] == rest_of_epoch
        assert len(model.seen) == len(whole) - 3 * 16
        trainer.print(f"Trained {'pinned' if pinned else 'live'} with {loader.result.config}.")


if __name__ == "__main__":
    main()
