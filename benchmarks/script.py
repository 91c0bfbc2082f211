"""An ordinary training script with torch's own loader, for `loadtune run` to watch.

Arguments: a workload, its folder, the epochs, and the loader's keywords as JSON.
"""

import json
import sys
import time
import warnings
from pathlib import Path

import torch

from benchmarks.workloads import WORKLOADS


def main() -> None:
    name, scratch, epochs, settings = sys.argv[1:]
    warnings.filterwarnings("ignore", "This DataLoader will create")
    work = WORKLOADS[name](Path(scratch))
    if work.context:
        torch.multiprocessing.set_start_method(work.context)
    began = time.perf_counter()
    loader = torch.utils.data.DataLoader(work.dataset, **work.arguments, **json.loads(settings))
    for _ in range(int(epochs)):
        for batch in loader:
            work.train_step(work.model, batch)
    del loader
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main()
