import json
import sys

import pytest
from PIL import Image

import loadtune
from loadtune.cli.images import ImageFiles, training_transform
from loadtune.cli.main import main
from tests.conftest import FIXTURE, python
from tests.helpers import flat

DATA = """
    import torch
    print("importing")
    rows = [torch.ones(2)] * 4
    number = 3
    def loader(): return torch.utils.data.DataLoader(rows, 2)
    def broken(): raise OSError("[red]disk\\x1b[2J")
    def net(): return torch.nn.Linear(2, 1)
"""


@pytest.fixture
def folder(tmp_path, script, monkeypatch):
    script(DATA, "my_data.py")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_data", None)


def save_image(path, mode="RGB", size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size).save(path)


@pytest.fixture
def photos(tmp_path):
    root = tmp_path / "my photos"
    for name, mode, size in [
        ("train/cat/A.JPG", "RGB", (40, 30)),
        ("train/cat/deep/grey one.jpeg", "L", (9, 90)),
        ("train/собака/猫.PNG", "RGBA", (1, 1)),
        ("train/собака/print.jpg", "CMYK", (64, 64)),
        ("train/собака/palette.gif", "P", (20, 20)),
        ("train/собака/deep.tif", "I;16", (20, 20)),
        ("train/.ipynb_checkpoints/A-checkpoint.jpg", "RGB", (9, 9)),
        ("val/cat/B.jpg", "RGB", (9, 9)),
    ]:
        save_image(root / name, mode, size)
    for clutter in (".DS_Store", "train/cat/._A.JPG", "train/cat/Thumbs.db"):
        (root / clutter).write_bytes(b"\0\5\26\7")
    (root / "train" / "nothing here").mkdir()
    return root


def test_an_ordinary_image_folder(photos):
    dataset = ImageFiles(str(photos), training_transform(16))
    assert dataset.classes == ["cat", "собака"] and dataset.labels == [0, 0, 1, 1, 1, 1]
    assert {dataset[index][0].shape for index in range(6)} == {(3, 16, 16)}
    assert len(ImageFiles(str(photos / "val" / "cat"), str)) == 1


def test_train_can_be_a_class(tmp_path):
    for name in ("train", "plane"):
        save_image(tmp_path / name / "a.jpg")
    assert ImageFiles(str(tmp_path), str).classes == ["plane", "train"]


def test_tune_a_folder_with_a_torchvision_model(photos, tmp_path, capsys):
    arguments = [
        "--model",
        "squeezenet1_1",
        "--image-size",
        "32",
        "--batch-size",
        "3",
        "--no-compile",
    ]
    outputs = ["--json", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]
    assert main(["tune", str(photos), *arguments, "--epochs", "2", *outputs]) == 0
    result = loadtune.Result.load(tmp_path / "r.json")
    assert capsys.readouterr().out == f"{result}\n"
    assert result.to_dict()["work"]["model"] == "SqueezeNet"
    assert (tmp_path / "r.html").read_text(encoding="utf-8") == result.to_html()


def test_a_damaged_image_is_named(photos, capsys):
    path = photos / "train" / "cat" / "A.JPG"
    path.write_bytes(path.read_bytes()[:300])
    assert main(["tune", str(photos), "--image-size", "8"]) == 2
    assert f"{path} is damaged" in capsys.readouterr().err


def test_json_on_standard_output_is_only_json(folder):
    arguments = [
        "--model",
        "my_data.py:net",
        "--num-workers",
        "0",
        "--allow",
        "threads",
        "--device",
        "cpu",
    ]
    done = python("-m", "loadtune", "tune", "my_data:loader", *arguments, "--json", "-")
    work = json.loads(done.stdout)["work"]
    assert (work["batch_size"], work["model"], work["allow"]) == (2, "Linear", ["threads"])
    assert done.stderr == "importing\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("tune nowhere", "does not exist"),
        ("tune empty", "holds no images"),
        ("tune my_data.py", "file.py:name"),
        ("tune other.py:rows", "other.py does not exist"),
        ("tune no_module:rows", "No module named"),
        ("tune my_data.py:row", "Did you mean rows?"),
        ("tune my_data.py:number", "not a dataset"),
        ("tune my_data.py:broken", "[red]disk\\x1b[2J"),
        ("tune my_data.py:loader --batch-size 3", "brings its own batch_size"),
        ("tune my_data.py:rows --model resnet17", "resnet18"),
        ("tune my_data.py:rows --model my_data.py:rows", "not a torch.nn.Module"),
        ("tune my_data.py:rows --batch-size 0", "1 or more"),
        ("tune my_data.py:rows --budget -1", "above 0"),
        ("tune my_data.py:rows --allow magic", "allow takes"),
        ("tune my_data.py:rows --try-compile", "--model"),
        ("tune my_data.py:broken --json no/where.json", "Cannot write"),
        ("tune my_data.py:broken --html empty", "is a folder"),
        ("show my_data.py", "not JSON"),
        ("show gone.json", "No such file"),
        ("run", "Name the script"),
        ("run gone.py", "does not exist"),
        ("run -m gone", "no module named"),
    ],
)
def test_bad_input_is_exit_code_2_and_one_message(folder, capsys, arguments, words):
    try:
        status = main(arguments.split())
    except SystemExit as stop:
        status = stop.code
    error = capsys.readouterr().err
    assert status == 2 and words in error and "Traceback" not in error


def test_help_and_show_import_no_torch():
    check = (
        "import sys; from loadtune.cli.main import main\n"
        "try: main({})\n"
        "finally: assert 'torch' not in sys.modules"
    )
    for arguments, words in (
        (["--help"], "examples:"),
        (["tune", "--help"], "loadtune tune photos/"),
        (["--version"], loadtune.__version__),
        (["show", str(FIXTURE)], "Settings to paste"),
    ):
        done = python("-c", check.format(arguments))
        assert (done.returncode, done.stderr) == (0, "") and words in done.stdout


def test_what_a_worker_imports_is_light():
    done = python(
        "-c", "import sys; from loadtune import DataLoader, autotune; print(*sys.modules)"
    )
    assert "loadtune.pipeline.fetcher" in done.stdout
    assert not {"optuna", "rich", "jinja2"} & set(done.stdout.split())


def test_verbose_tells_decisions_on_standard_error_and_keeps_the_users_text_as_text(script):
    path = script("""
        import os
        class Data:
            def __len__(self): return 8
            def __getitem__(self, index):
                if os.getpid() != MAIN:
                    raise OSError("\\x1b[2J100%s")
                return index
        MAIN = os.getpid()
    """)
    done = python("-m", "loadtune", "tune", f"{path}:Data", "--verbose", "--json", "-")
    assert json.loads(done.stdout)["best"]["config"]["num_workers"] == 0
    assert "loadtune: Ruled out by [" in done.stderr and "loadtune: Chosen: 0" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_cp1252_console_gets_plain_text(tmp_path):
    document = json.loads(FIXTURE.read_text())
    document["work"]["dataset"] = "写真"
    (tmp_path / "a.json").write_text(json.dumps(document))
    variables = {"PYTHONIOENCODING": "cp1252", "FORCE_COLOR": "1"}
    done = python("-m", "loadtune", "show", tmp_path / "a.json", env=variables)
    assert done.returncode == 0 and "\\u5199" in done.stdout and "\x1b" not in done.stdout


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
            time.sleep(0.025)
            return torch.rand(1) + random.random()
"""


@pytest.fixture
def training(script):
    script(NEIGHBOUR, "neighbour.py")
    return lambda ending="": script(TRAINING.format(ending=ending))


def test_run_changes_nothing_and_reports_on_each_loader(training, tmp_path):
    path, arguments = training("sys.exit(3)"), ["spawn", "--json", "x", "--help"]
    plain = python(path, *arguments)
    watched = python("-m", "loadtune", "run", "--json", tmp_path / "r.json", path, *arguments)
    assert (
        (watched.returncode, watched.stdout)
        == (plain.returncode, plain.stdout)
        == (3, plain.stdout)
    )
    first, second = json.loads((tmp_path / "r.json").read_text())["loaders"]
    assert first["work"]["origin"].endswith("train.py:10") and first["delivered_batches"] == 32
    assert second["baseline"]["num_workers"] == 1 and first["waited_seconds"] > 128 * 0.025
    if first["machine"]["start_method"] == "fork":
        assert first["best"]["predicted"] and first["best"]["config"]["num_workers"] > 0
        assert "is predicted to be" in flat(watched.stderr)
    assert watched.stderr.count("DataLoader at") == 2
    assert main(["show", str(tmp_path / "r.json")]) == 0


@pytest.mark.fork
@pytest.mark.parametrize(("error", "status"), [("ValueError", 1), ("KeyboardInterrupt", 130)])
def test_run_reports_after_an_exception(training, error, status):
    done = python("-m", "loadtune", "run", training(f"raise {error}"), "fork")
    traceback, _, report = done.stderr.partition("DataLoader at")
    assert done.returncode == status and "Settings to paste" in report
    assert error in traceback and traceback.count('File "') == 1


@pytest.mark.fork
def test_run_a_module_tuned_and_stop_early(training, tmp_path):
    training("print('reached the end')")
    options = ["--tune", "--max-batches", "20", "--json", "-", "--html", "r.html"]
    done = python("-m", "loadtune", "run", *options, "-m", "train", "fork", cwd=tmp_path)
    first = json.loads(done.stdout)["loaders"][0]
    assert (done.returncode, first["mode"], first["delivered_batches"]) == (0, "live", 20)
    assert "reached the end" not in done.stderr and "stopped after 20" in done.stderr
    assert "<svg" in (tmp_path / "r.html").read_text(encoding="utf-8")
