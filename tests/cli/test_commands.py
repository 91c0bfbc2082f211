import json
import os
import subprocess
import sys

import pytest
from PIL import Image

import loadtune
from loadtune.cli.images import ImageFiles, training_transform
from loadtune.cli.main import main
from tests.cli.child import run_command
from tests.conftest import FIXTURE, environment, python
from tests.helpers import flat
from tests.probe.helpers import trials_given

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


@trials_given()
def test_tune_a_folder_with_a_torchvision_model(photos, tmp_path, capsys):
    arguments = ["--model", "squeezenet1_1", "--no-compile"]
    arguments += ["--image-size", "32", "--batch-size", "3"]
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


@trials_given(loadtune.Config(threads=2))
def test_json_on_standard_output_is_only_json(folder):
    arguments = ["--model", "my_data.py:net", "--device", "cpu"]
    arguments += ["--num-workers", "0", "--allow", "threads"]
    done = run_command("tune", "my_data:loader", *arguments, "--json", "-")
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
    assert "loadtune.pipeline.fetch.map_style" in done.stdout and done.stderr == ""
    assert not {"optuna", "rich", "jinja2"} & set(done.stdout.split())


@pytest.mark.fork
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
    done = run_command("tune", f"{path}:Data", "--verbose", "--json", "-")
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


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    "arguments", [["--help"], ["show", FIXTURE], ["compare", FIXTURE, FIXTURE]]
)
def test_a_full_disk_on_standard_output_is_one_message(arguments):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "loadtune", *arguments]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment())
    assert done.returncode == 2
    assert done.stderr == b"loadtune: Cannot write the output: No space left on device.\n"


@pytest.mark.fork
@pytest.mark.parametrize(
    "body",
    [
        "leave_free(7)",
        "leave_free(390); GREED = 200",
    ],
    ids=["few are left", "the dataset leaks them"],
)
def test_running_out_of_descriptors_is_named(script, body):
    path = script(f"""
        import os, resource
        GREED, kept = 0, []
        def leave_free(count):
            free = [os.open(os.devnull, os.O_RDONLY) for _ in range(count)]
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(free) + 1, 4096))
            for descriptor in free: os.close(descriptor)
        class Data:
            def __len__(self): return 64
            def __getitem__(self, index):
                kept.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(GREED))
                return index
        {body}
    """)
    done = run_command("check", f"{path}:Data")
    assert done.returncode in (2, 3)
    assert "out of file descriptors" in flat(done.stdout + done.stderr)
    assert "Traceback" not in done.stderr and "fault in loadtune" not in flat(done.stdout)
