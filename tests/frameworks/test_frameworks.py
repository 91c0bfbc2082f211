"""Accelerate, the transformers Trainer and Lightning, each with the real library."""

import copy
import itertools
import json
import threading
import warnings

import pytest
import torch
from torch import nn

import loadtune
from loadtune import Config, LoadtuneError
from tests.conftest import python
from tests.helpers import (
    BRIEF,
    assert_same,
    codes,
    draw_all,
    force_move,
    result_for,
    seed_all,
    tensors,
    tune,
)
from tests.samples import Numbers, Reads, Stream

# The libraries take seconds to import, so these run with the examples.
pytestmark = [
    pytest.mark.examples,
    pytest.mark.filterwarnings("ignore:The dirpath has changed", "error:loadtune"),
    pytest.mark.usefixtures("one_thread"),
]


@pytest.fixture
def accelerator():
    import accelerate

    return accelerate.Accelerator(cpu=True)


def in_a_thread(index):
    return index, threading.current_thread() is not threading.main_thread()


def test_a_prepared_loader_runs_our_levers_and_gives_the_same_batches(accelerator):
    dataset = Reads(in_a_thread, length=22)
    prepared = accelerator.prepare(torch.utils.data.DataLoader(dataset, 4, shuffle=True))
    seed_all(0)
    before = [keys.tolist() for keys, _ in prepared]
    assert result_for(dataset, Config(threads=2)).apply(prepared) is prepared
    seed_all(0)
    after = [(keys.tolist(), all(flags), prepared.end_of_dataloader) for keys, flags in prepared]
    assert after == [(keys, True, keys is before[-1]) for keys in before]


@pytest.mark.parametrize("had", [0, 2, 5, 6])
@pytest.mark.parametrize("stateful", [False, True])
def test_a_prepared_loaders_state_counts_only_what_the_loop_has_had(had, stateful):
    import accelerate

    settings = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    dataset = Numbers(22)

    def make():
        prepared = accelerator.prepare(torch.utils.data.DataLoader(dataset, 4))
        return result_for(dataset, Config(num_workers=1)).apply(prepared)

    batches = iter(first := make())
    assert len(list(itertools.islice(batches, had))) == had
    (second := make()).load_state_dict(first.state_dict())
    assert torch.cat(list(second)).tolist() == list(range(had % 6 * 4, 22))
    first.close()


def test_autotune_takes_a_prepared_loader(accelerator):
    prepared = accelerator.prepare(torch.utils.data.DataLoader(tensors(), 8, num_workers=1))
    result = tune(prepared, budget=BRIEF)
    assert result.baseline.num_workers == 1 and "custom-loader" not in codes(result)


def test_a_live_loader_goes_on_tuning_once_it_is_prepared(accelerator, no_moves):
    prepared = accelerator.prepare(loadtune.DataLoader(Numbers(), 4, max_workers=3))
    batches = iter(prepared)
    first = [next(batches) for _ in range(3)]
    force_move(prepared.base_dataloader, Config(num_workers=2))
    assert torch.cat([*first, *batches]).tolist() == list(range(64))
    assert prepared.stats()["batches"] == 16
    assert prepared.result.config.num_workers == 2
    assert prepared.result.to_dict()["work"]["max_workers"] == 3
    prepared.close()


def test_a_prepared_loader_keeps_its_config_and_so_does_one_that_skips_batches(accelerator):
    ours = loadtune.DataLoader(Reads(in_a_thread, length=22), 4, config=Config(threads=2))
    prepared = accelerator.prepare(ours)
    for loader, first in ((prepared, 0), (accelerator.skip_first_batches(prepared, 2), 8)):
        keys, flags = map(torch.cat, zip(*loader, strict=True))
        assert keys.tolist() == list(range(first, 22)) and flags.all()


def test_a_live_loader_that_accelerate_makes_stateful_is_named():
    import accelerate

    settings = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    with pytest.warns(UserWarning, match="torchdata.*Leave out use_stateful_dataloader"):
        prepared = accelerator.prepare(loadtune.DataLoader(Numbers(), 4))
    assert torch.cat(list(prepared)).tolist() == list(range(64))


def test_monais_loader_is_applied_with_its_own_collation_and_seeding():
    import monai.data

    rows = monai.data.Dataset([[{"x": torch.tensor(n)}, {"x": torch.tensor(-n)}] for n in range(8)])
    loader = monai.data.DataLoader(rows, batch_size=4)
    twin = result_for(rows, Config(num_workers=1)).apply(loader)
    assert_same(list(twin), list(loader))
    assert twin.worker_init_fn is loader.worker_init_fn is not None


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.EmbeddingBag(100, 2)
        self.drop = nn.Dropout(0.2)

    def forward(self, input_ids, labels):
        return {"loss": nn.functional.cross_entropy(self.drop(self.embed(input_ids)), labels)}


class TakesAnything(Classifier):
    def forward(self, input_ids, labels, **rest):
        assert list(rest) == ["text"]
        return super().forward(input_ids, labels)


def reviews():
    import datasets

    ids = [[n, n + 1, 3] for n in range(64)]
    return datasets.Dataset.from_dict(
        {"text": ["ok"] * 64, "input_ids": ids, "labels": [0, 1] * 32}
    )


def bert():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=100, intermediate_size=8, **sizes)
    return transformers.BertForSequenceClassification(config)


@pytest.mark.parametrize(
    "make", [Classifier, TakesAnything, bert, lambda: nn.DataParallel(Classifier())]
)
def test_columns_that_forward_does_not_take_are_left_out(make):
    result = tune(reviews().with_format("torch"), model=make(), try_compile=False, budget=BRIEF)
    assert result.to_dict()["costs"]["step"] > 0


def test_they_are_left_out_before_a_collator_that_would_refuse_them():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    collator = transformers.DataCollatorWithPadding(tokenizer)
    rows = reviews()
    result = tune(rows, collate_fn=collator, model=bert(), try_compile=False, budget=BRIEF)
    assert result.to_dict()["costs"]["step"] > 0 and "text" in rows.column_names


def trainer_for(folder, make=Classifier, **arguments):
    import transformers

    class Counting(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.seen["rows"].append(inputs["input_ids"][:, 0].tolist())
            self.log({"rows": len(self.seen["rows"])})
            return super().compute_loss(model, inputs, *args, **kwargs)

    usual = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "save_strategy": "no"}
    usual |= {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    seed_all(0)
    arguments = transformers.TrainingArguments(folder, **usual | arguments)
    trainer = Counting(make(), arguments, train_dataset=reviews())
    trainer.seen = {"rows": []}
    return trainer


def outcome(trainer, checkpoint=None):
    trainer.train(checkpoint)
    return trainer.seen, dict(trainer.model.state_dict()), draw_all()


@pytest.mark.parametrize(
    ("arguments", "length"),
    [
        ({}, (2, None)),
        ({"make": bert, "gradient_checkpointing": True, "num_train_epochs": 1.5}, (None, 12)),
        ({"max_steps": 5, "gradient_accumulation_steps": 2}, (None, 10)),
    ],
)
def test_autotune_finds_a_trainers_job_and_training_is_as_it_would_have_been(
    tmp_path, arguments, length
):
    expected = outcome(trainer_for(tmp_path, **arguments))
    trainer = trainer_for(tmp_path, **arguments)
    before = copy.copy(vars(trainer))
    report = loadtune.autotune(trainer, try_compile=False, budget=BRIEF, progress=False).to_dict()
    work = report["work"]
    assert (work["epochs"], work["steps"], work["batch_size"]) == (*length, 8)
    assert work["model"] == type(trainer.model).__name__ and report["costs"]["step"] > 0
    assert vars(trainer) == before and not trainer.state.log_history
    assert not getattr(trainer.model, "is_gradient_checkpointing", False)
    assert_same(outcome(trainer), expected)


def test_a_trainer_runs_our_loader_also_when_it_resumes(tmp_path, monkeypatch):
    saving = {"save_strategy": "steps", "save_steps": 3}
    expected = outcome(trainer_for(tmp_path, **saving))
    resumed = outcome(trainer_for(tmp_path), str(tmp_path / "checkpoint-3"))
    started = []
    start = loadtune.DataLoader._loadtune_iterator
    monkeypatch.setattr(
        loadtune.DataLoader,
        "_loadtune_iterator",
        lambda loader: started.append(loader.config.config) or start(loader),
    )
    for checkpoint, wanted in ((None, expected), (str(tmp_path / "checkpoint-3"), resumed)):
        trainer = trainer_for(tmp_path)
        for config in (Config(threads=3), Config(num_workers=1, prefetch_factor=3)):
            assert result_for(trainer.train_dataset, config, None, 8).apply(trainer) is trainer
        assert_same(outcome(trainer, checkpoint), wanted)
    assert started == [config] * 4


@pytest.mark.fork
@pytest.mark.parametrize("framework", ["accelerate", "transformers"])
def test_run_tunes_them_live(framework, script, tmp_path):
    path = script("""
        import sys, time, accelerate, torch, transformers

        class Remote(torch.utils.data.Dataset):
            def __len__(self):
                return 1600
            def __getitem__(self, index):
                time.sleep(0.005)
                return {"x": torch.tensor([float(index)])}

        class Model(torch.nn.Linear):
            def forward(self, x):
                seen.extend(x[:, 0].tolist())
                return {"loss": super().forward(x).mean()}

        seen, model = [], Model(1, 1)
        if sys.argv[1] == "accelerate":
            loader = torch.utils.data.DataLoader(Remote(), 8, shuffle=True)
            for batch in accelerate.Accelerator(cpu=True).prepare(loader):
                model(**batch)
        else:
            arguments = transformers.TrainingArguments(
                "out", num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=True
            )
            transformers.Trainer(model, arguments, train_dataset=Remote()).train()
        assert sorted(seen) == list(range(1600))
    """)
    command = "-m", "loadtune", "run", "--tune", "--json", "report.json", path, framework
    done = python(*command, cwd=tmp_path, env={"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    (report,) = json.loads((tmp_path / "report.json").read_text())["loaders"]
    assert report["mode"] == "live" and report["choices"][-1]["config"]["num_workers"] > 0


def lightning_parts(make_loader=torch.utils.data.DataLoader):
    import lightning

    class Data(lightning.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.splits = {}

        def setup(self, stage):
            if not self.splits:
                self.splits["train"], _ = torch.utils.data.random_split(tensors(), [48, 16])

        def train_dataloader(self):
            return make_loader(self.splits["train"], batch_size=8, shuffle=True)

        def on_after_batch_transfer(self, batch, index):
            return {"x": batch[0], "y": batch[1]} if self.trainer.training else batch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 3)
            self.seen = []

        def training_step(self, batch, index):
            self.seen.append(batch["x"][:, 0].tolist())
            return nn.functional.cross_entropy(self.layer(batch["x"]), batch["y"])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    seed_all(0)
    return Data(), Model()


def fit(data, model, folder, checkpoint=None, **limits):
    import lightning

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=2, save_top_k=-1
    )
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=saver, **quiet | limits)
    trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    return model.seen, dict(model.state_dict())


def test_autotune_takes_a_data_module_and_the_fit_is_as_it_would_have_been(tmp_path):
    expected = fit(*lightning_parts(), tmp_path / "a")
    (data, model) = lightning_parts()
    result = loadtune.autotune(data, model=model, try_compile=False, budget=BRIEF, progress=False)
    assert result.to_dict()["work"]["samples"] == 48 and result.to_dict()["costs"]["step"] > 0
    assert (data.splits, data.trainer) == ({}, None)
    assert_same(fit(data, model, tmp_path / "b"), expected)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda *args, **kwargs: {"a": 1, "b": 2}, "gave a dict"),
        (lambda *args, **kwargs: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_data_module_without_one_loader_is_refused_with_the_cause(make, cause):
    with pytest.raises(LoadtuneError, match=cause):
        loadtune.autotune(lightning_parts(make)[0])


@pytest.mark.parametrize("step", [2, 6, 8])
def test_a_lightning_checkpoint_resumes_with_the_batches_that_were_to_come(tmp_path, step):
    def with_workers(count):
        return lambda *args, **kwargs: loadtune.DataLoader(
            *args, generator=torch.Generator().manual_seed(1), num_workers=count, **kwargs
        )

    seen, weights = fit(*lightning_parts(with_workers(0)), tmp_path)
    rest = fit(*lightning_parts(with_workers(1)), tmp_path / "b", tmp_path / f"step={step}.ckpt")
    assert_same(rest, (seen[step:], weights))


class Unsized:
    def __iter__(self):
        return iter(range(48))


@pytest.mark.parametrize("step", [2, 4, 6])
@pytest.mark.parametrize(
    ("kind", "limit"),
    [("sized", 4), ("unsized", 1.0), ("unsized", 4), ("stream", 1.0), ("stream", 4)]
    + [("own state", 1.0), ("own state in workers", 1.0)],
)
def test_lightning_loses_no_batch_that_it_holds_back_or_cuts_off(tmp_path, kind, limit, step):
    from tests.live.test_resume_streams import Bookmarked

    warnings.filterwarnings("ignore", "loadtune: to resume this iterable dataset, its first")

    def as_rows(numbers):
        return torch.tensor(numbers).float()[:, None].expand(-1, 8) / 100, torch.tensor(numbers) % 3

    def make(*_, **__):
        streams = {"stream": Stream(48), "own state": Bookmarked()}
        dataset = streams.get(kind.removesuffix(" in workers"), Numbers(48))
        sampler = Unsized() if kind == "unsized" else None
        workers = 2 if "workers" in kind else 0
        config = Config(num_workers=workers)
        return loadtune.DataLoader(dataset, 4, sampler=sampler, collate_fn=as_rows, config=config)

    seen, _ = fit(*lightning_parts(make), tmp_path, limit_train_batches=limit)
    checkpoint = tmp_path / f"step={step}.ckpt"
    rest, _ = fit(*lightning_parts(make), tmp_path / "b", checkpoint, limit_train_batches=limit)
    assert rest == seen[step:]


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
@pytest.mark.parametrize("short", [Numbers(6), Stream(6)], ids=["map-style", "iterable"])
def test_a_loader_that_has_run_out_beside_another_resumes_as_it_stood(tmp_path, mode, short):
    import lightning
    from lightning.pytorch.utilities import CombinedLoader

    warnings.filterwarnings("ignore", "loadtune: to resume this iterable dataset, its first")

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            self.seen.append([None if part is None else int(part[0]) for part in batch])
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight], 0.1)

    def train(folder, checkpoint=None):
        module = Module()
        module.weight = nn.Parameter(torch.zeros(1))
        module.seen = []
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], **quiet)
        loaders = [loadtune.DataLoader(each, 2, config=Config()) for each in (Numbers(14), short)]
        trainer.fit(module, CombinedLoader(loaders, mode), ckpt_path=checkpoint)
        return module.seen

    whole = train(tmp_path)
    for step in (2, 3, 5) if mode == "min_size" else (2, 3, 5, 7, 12):
        assert train(tmp_path / "again", tmp_path / f"step={step}.ckpt") == whole[step:], step


def test_a_loader_that_a_module_keeps_for_itself_is_not_counted_as_the_trainers(tmp_path):
    def make_own():
        return loadtune.DataLoader(range(4), 2, config=Config())

    def save(checkpoint):
        list(own)
        states.append(own.state_dict())

    (data, model) = lightning_parts()
    own = make_own()
    states = []
    model.on_save_checkpoint = save
    fit(data, model, tmp_path)
    (resumed := make_own()).load_state_dict(states[0])
    assert torch.cat(list(resumed)).tolist() == [0, 1, 2, 3]


def test_a_lightning_checkpoint_from_a_loader_with_no_state_loads(tmp_path):
    fit(*lightning_parts(), tmp_path)
    checkpoint = tmp_path / "step=2.ckpt"
    expected, _ = fit(*lightning_parts(), tmp_path / "b", checkpoint)
    assert fit(*lightning_parts(loadtune.DataLoader), tmp_path / "c", checkpoint)[0] == expected
