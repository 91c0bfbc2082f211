"""A complete training script: tune the loader, then train with it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import loadtune

EPOCHS = 10


def step(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def main():
    images, labels = load_digits(return_X_y=True)
    dataset = torch.utils.data.TensorDataset(
        torch.tensor(images / 16).float(), torch.tensor(labels)
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(dataset, batch_size=64, shuffle=True, num_workers=2)

    result = loadtune.autotune(loader, model=model, step=step, optimizer=optimizer, epochs=EPOCHS)
    print(result)
    loader, model = result.apply(loader, device=device), result.apply(model)

    for _ in range(EPOCHS):
        for batch in loader:
            loss = step(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"Trained; the last loss was {loss.item():.3f}.")


# Windows and macOS import this file in each worker, so the work goes under a guard.
if __name__ == "__main__":
    main()
