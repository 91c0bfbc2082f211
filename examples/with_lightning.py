"""Lightning, with a pinned loader and a live one. `--devices 2` trains on two CPU processes."""

import argparse

import lightning
import torch
from torch import nn

import loadtune

SAMPLES = 256


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
        self.dataset = torch.utils.data.TensorDataset(
            torch.randn(SAMPLES, 8), torch.arange(SAMPLES) % 2
        )
        self.tuned, self.seen = None, 0

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        self.seen += len(batch[0])
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        # With config=None, the loader tunes itself during training.
        return loadtune.DataLoader(self.dataset, batch_size=16, shuffle=True, config=self.tuned)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    devices = parser.parse_args().devices
    for pinned in (True, False):
        model = Classifier()
        if pinned:
            model.tuned = loadtune.autotune(model.dataset, batch_size=16, model=model, epochs=2)
        trainer = lightning.Trainer(
            max_epochs=2,
            accelerator="cpu",
            devices=devices,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model)
        loader = trainer.train_dataloader
        assert isinstance(loader, loadtune.DataLoader) and loader.config == model.tuned
        assert model.seen == 2 * SAMPLES // devices
        trainer.print(f"Trained {'pinned' if pinned else 'live'} with {loader.result.config}.")


if __name__ == "__main__":
    main()
