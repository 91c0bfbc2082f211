"""WebDataset. Workers split the shards, so loadtune checks that no sample is lost or repeated."""

import os
import tempfile

import numpy as np
import webdataset

import loadtune

SHARDS, PER_SHARD = 3, 40


def write_shards():
    pixels = np.random.default_rng(0).integers(0, 255, (256, 256, 3), dtype=np.uint8)
    for shard in range(SHARDS):
        with webdataset.TarWriter(f"shard-{shard}.tar") as writer:
            for number in range(shard * PER_SHARD, (shard + 1) * PER_SHARD):
                writer.write({"__key__": str(number), "jpg": pixels, "cls": number})


def main():
    write_shards()
    shards = [f"shard-{shard}.tar" for shard in range(SHARDS)]
    source = webdataset.WebDataset(shards, shardshuffle=False, empty_check=False)
    dataset = source.decode("torchrgb8").to_tuple("jpg", "cls")

    result = loadtune.autotune(dataset, batch_size=8)
    print(result)
    assert result.config.num_workers <= SHARDS

    loader = loadtune.DataLoader(dataset, batch_size=8, config=result)
    labels = sorted(label for _, batch in loader for label in batch.tolist())
    assert labels == list(range(SHARDS * PER_SHARD))
    print("Read every sample once.")


if __name__ == "__main__":
    start = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            main()
        finally:
            os.chdir(start)
