"""`loadtune run` on whole scripts."""

import json

import pytest

from loadtune.cli.main import main
from loadtune.records import storage
from loadtune.records.record import Costs
from loadtune.report.run.verdict import gpu_time, names
from loadtune.search import passive
from tests.cli.child import run_command
from tests.conftest import python
from tests.helpers import flat, found

TRAINING = """
    import os, random, sys, time
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch
    from neighbour import Noisy

    if __name__ == "__main__":
        torch.manual_seed(0), random.seed(0)
        print(sys.argv, __file__, sys.path[0], torch.get_num_threads())
        loader = torch.utils.data.DataLoader(Noisy(), 4, True)
        for epoch in range(2):
            print([batch.sum().item() for batch in loader], torch.rand(1))
            checks = torch.utils.data.DataLoader(
                Noisy(), 16, num_workers=1, multiprocessing_context=sys.argv[1]
            )
            if epoch or sys.argv[1] == "fork":
                print([batch.sum().item() for batch in checks])
        {ending}
"""
NEIGHBOUR = """
    import random, time, torch
    class Noisy(torch.utils.data.Dataset):
        def __len__(self): return 64
        def __getitem__(self, index):
            time.sleep({sample_seconds})
            return torch.rand(1) + random.random()
"""


@pytest.fixture
def training(script):
    def write(ending, sample_seconds=0.003):
        script(NEIGHBOUR.format(sample_seconds=sample_seconds), "neighbour.py")
        return script(TRAINING.format(ending=ending))

    return write


@pytest.mark.slow
def test_run_changes_nothing_and_reports_on_each_loader(training, tmp_path):
    path = training("sys.exit(3)", sample_seconds=0.025)
    arguments = ["spawn", "--json", "x", "--help"]
    plain = python(path, *arguments)
    watched = python("-m", "loadtune", "run", "--json", tmp_path / "r.json", path, *arguments)
    assert watched.returncode == plain.returncode == 3
    assert watched.stdout == plain.stdout
    first, second = json.loads((tmp_path / "r.json").read_text())["loaders"]
    assert first["work"]["origin"].endswith("train.py:10") and first["delivered_batches"] == 32
    assert second["baseline"]["num_workers"] == 1 and first["waited_seconds"] > 128 * 0.025
    if first["machine"]["start_method"] == "fork":
        assert first["best"]["predicted"] and first["best"]["config"]["num_workers"] > 0
        assert "is predicted to save" in flat(watched.stderr)
    assert watched.stderr.count("DataLoader at") == 2
    assert "exited with code 3" in flat(watched.stderr)
    assert main(["show", str(tmp_path / "r.json")]) == 0


@pytest.fixture
def slow_storage(monkeypatch):
    """Advice is worked out from the figures of slow storage, whatever the clock has shown."""
    advisor_for = passive.advisor_for
    costs = Costs(batch_cpu=0, batch_wait=0, step=0.005, step_cpu=0, startup=0.05)
    seen = passive.RunSummary(waited=0.2, receive=0.0003, costs=costs, all_cores=2)
    reading = passive.ReaderCosts(cpu=0.001, wait=0.2)
    monkeypatch.setattr(
        passive, "advisor_for", lambda space, *_: advisor_for(space, seen, reading, True)
    )


@pytest.mark.fork
@pytest.mark.parametrize(
    ("error", "status"),
    [("ValueError", 1), pytest.param("KeyboardInterrupt", 130, marks=pytest.mark.slow)],
)
def test_run_reports_after_an_exception(training, slow_storage, error, status):
    options = "--epochs", "1000", "--allow", "persistent_workers"
    done = run_command("run", *options, training(f"raise {error}"), "fork")
    traceback, _, report = done.stderr.partition("Where the time went")
    assert done.returncode == status and "Change num_workers=0 to num_workers=" in flat(report)
    assert error in traceback and traceback.count('File "') == 1


@pytest.mark.fork
def test_run_predicts_what_tuning_would_gain(training, slow_storage, tmp_path):
    options = "--epochs", "1000", "--max-workers", "4", "--json", "r.json"
    done = run_command("run", *options, training(""), "fork", cwd=tmp_path)
    gain = found(storage.read(tmp_path / "r.json").records[0], "tune-would-help").numbers["gain"]
    assert 2 < gain < 5
    assert "With --tune --max-workers 4, its loops are predicted to be" in flat(done.stderr)


@pytest.mark.fork
def test_run_a_module_tuned_and_stop_early(training, tmp_path):
    training("print('reached the end')")
    options = ["--tune", "--max-batches", "20", "--json", "-", "--html", "r.html"]
    done = run_command("run", *options, "-m", "train", "fork", cwd=tmp_path)
    first = json.loads(done.stdout)["loaders"][0]
    assert (done.returncode, first["mode"], first["delivered_batches"]) == (0, "live", 20)
    assert "reached the end" not in done.stderr and "stopped after 20" in done.stderr
    assert "<svg" in (tmp_path / "r.html").read_text(encoding="utf-8")


SHAPES = """
    import itertools, threading, time, torch, loadtune
    from torch.utils.data import DataLoader
    class Data(torch.utils.data.Dataset):
        def __init__(self, size): self.size = size
        def __len__(self): return self.size
        def __getitem__(self, index): return index
    class Repeats(torch.utils.data.IterableDataset):
        def __iter__(self): return iter(range(8))
    def make(size):
        return DataLoader(Data(size), 2)
    if __name__ == "__main__":
        train = make(8)
        val = make(8)
        next(iter(train))
        for epoch in range(3):
            for _ in train: time.sleep(0.01)
            list(itertools.islice(val, len(val)))
            list(DataLoader(Data(6), 2))
        for size in range(1, 10): list(DataLoader(Data(size)))
        list(loadtune.DataLoader(Data(5)))
        reader = threading.Thread(target=list, args=[DataLoader(Data(3))])
        reader.start(), reader.join()
        list(DataLoader(Repeats(), num_workers=2))
        iter(DataLoader(Data(3)))
"""


@pytest.mark.fork
@pytest.mark.slow
def test_each_loader_is_told_apart_and_its_epochs_are_counted(script, tmp_path):
    done = run_command("run", "--json", "r.json", script(SHAPES).name, cwd=tmp_path)
    records, run = storage.read(tmp_path / "r.json")
    counts = [(spent.batches, spent.epochs, spent.passes) for spent in run.loaders]
    assert dict(zip(names(records, run), counts, strict=True)) == {
        "train.py:11 from train.py:13": (13, 3, 4),
        "train.py:11 from train.py:14": (12, 3, 3),
        "train.py:19": (9, 3, 3),
        **{f"train.py:20 ({size} samples)": (size, 1, 1) for size in (2, 3)},
        "train.py:20 (1 sample)": (1, 1, 1),
        "train.py:20 (4 samples)": (39, 6, 6),
        "train.py:21": (5, 1, 1),
        "train.py:22": (3, 1, 1),
        "train.py:24": (16, 1, 1),
    }
    assert [record.work.epochs for record in records[:3]] == [3, 3, 3]
    assert [spent.in_thread for spent in run.loaders[-3:]] == [False, True, False]
    parts = run.startup_seconds + run.waiting_seconds + run.step_seconds + run.rest_seconds
    assert parts == pytest.approx(run.seconds) and run.loaders[0].step_seconds > 0.12
    assert sum(part.seconds for part in run.timeline) >= run.seconds
    assert "1. DataLoader at train.py:24: not safe" in done.stderr
    assert "num_workers=2 to num_workers=" in flat(done.stderr)


@pytest.mark.examples
def test_a_frameworks_loader_is_traced_to_where_its_settings_are(script, tmp_path):
    path = script("""
        import time, accelerate, torch, transformers
        class Remote(torch.utils.data.Dataset):
            def __len__(self): return 320
            def __getitem__(self, index):
                time.sleep(0.01)
                return {"x": torch.tensor([1.0])}
        class Model(torch.nn.Linear):
            def forward(self, x): return {"loss": super().forward(x).mean()}
        loader = torch.utils.data.DataLoader(Remote(), 8)
        prepared = accelerate.Accelerator().prepare(loader)
        list(prepared)
        arguments = transformers.TrainingArguments(
            "out", num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=True
        )
        transformers.Trainer(Model(1, 1), arguments, train_dataset=Remote()).train()
    """)
    done = python("-m", "loadtune", "run", path.name, cwd=tmp_path, env={"OMP_NUM_THREADS": "1"})
    report = flat(done.stderr)
    assert "DataLoader at train.py:10" in report and "DataLoader at train.py:16" in report
    assert report.count("in 1 epoch.") == 2
    assert report.count("In TrainingArguments, change dataloader_num_workers=0 to") == 1


@pytest.mark.fork
@pytest.mark.slow
def test_the_advice_minds_what_the_dataset_keeps(script, tmp_path):
    path = script("""
        import time, torch
        class Caches(torch.utils.data.Dataset):
            def __init__(self): self.kept = {}
            def __len__(self): return 200
            def __getitem__(self, index):
                if index not in self.kept:
                    time.sleep(0.01)
                    self.kept[index] = torch.full((4,), index)
                return self.kept[index]
        class OpensLate(torch.utils.data.Dataset):
            file = None
            def __len__(self): return 100
            def __getitem__(self, index):
                self.file = self.file or open(__file__, "rb", buffering=0)
                time.sleep(0.02), self.file.seek(index)
                return self.file.read(1)[0]
        for dataset, epochs in ((Caches(), 2), (OpensLate(), 1)):
            loader = torch.utils.data.DataLoader(dataset, 4)
            for _ in range(epochs): list(loader)
    """)
    done = run_command("run", "--json", tmp_path / "r.json", path)
    caches, opens = storage.read(tmp_path / "r.json").records
    assert caches.best.config.num_workers == 0 and "[dataset-caches]" in done.stderr
    assert opens.best.config.num_workers > 0


GPU_STEPS = {
    "stand-in": """
        from simulation.fake_gpu import FakeGpu
        gpu = (installed := FakeGpu().installed()).__enter__()
        torch.cuda.is_initialized, torch.cuda.memory_allocated = lambda: True, lambda device: 1
        def step(): gpu.step(0.001, 0.05)
    """,
    "cuda": """
        weights = torch.ones(8192, 8192, device="cuda")
        def step(): [weights @ weights for _ in range(3)]
    """,
}


@pytest.mark.parametrize(
    ("device", "samples"), [("stand-in", 8), pytest.param("cuda", 30, marks=pytest.mark.gpu)]
)
def test_a_gpus_time_has_three_parts(script, tmp_path, device, samples):
    path = script(f"""
        import time, torch
        {GPU_STEPS[device]}
        class Slow(torch.utils.data.Dataset):
            def __len__(self): return {samples}
            def __getitem__(self, index):
                time.sleep(0.1)
                return index
        for _ in torch.utils.data.DataLoader(Slow()): step()
    """)
    command = "run", "--json", tmp_path / "r.json", path
    # A forked child could not use CUDA.
    done = python("-m", "loadtune", *command) if device == "cuda" else run_command(*command)
    shares = gpu_time(storage.read(tmp_path / "r.json").run)
    assert done.returncode == 0 and "GPU time in the loops" in done.stderr
    assert 0 < shares.data < 1 and (shares.busy is None or sum(shares) == pytest.approx(1))
