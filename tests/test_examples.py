"""Each example and the notebook, with its real library."""

import nbclient
import nbformat
import pytest

from tests.conftest import ROOT, TORCHRUN, python

RUNS = {
    "train.py": ((), (), "Trained; the last loss"),
    "slow_job.py": (("-m", "loadtune", "run"), (), "Trained, and scored"),
    "with_lightning.py": ((), ("--devices", "2"), "Trained live"),
    "with_hugging_face.py": ((), (), "Trained with the Trainer"),
    "with_accelerate.py": (TORCHRUN, (), "Trained and resumed with Accelerate"),
    "with_fsdp.py": (TORCHRUN, (), "Trained live on every rank"),
    "resume.py": ((), (), "The same batches"),
    "with_torchrun.py": (TORCHRUN, (), "Trained on every rank"),
    "with_webdataset.py": ((), (), "Read every sample once"),
    "with_hdf5.py": ((), (), "Read every sample once"),
}

# Tests run side by side, and OpenMP threads that have to queue for cores slow a step tenfold.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}

pytestmark = pytest.mark.examples


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_example(name, tmp_path):
    launcher, arguments, ending = RUNS[name]
    done = python(*launcher, ROOT / "examples" / name, *arguments, cwd=tmp_path, env=ONE_THREAD)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(ending) == 1
    assert "not safe" not in done.stdout


@pytest.mark.parametrize(
    ("hidden", "origin"),
    [((), "Photographs from scikit-image"), (("skimage", "scipy"), "loadtune drew these pictures")],
    ids=["photographs", "drawings"],
)
def test_the_demo(hidden, origin):
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden}));"
        "runpy.run_module('loadtune', run_name='__main__')"
    )
    done = python("-c", code, "demo", env=ONE_THREAD)
    assert (done.returncode, done.stderr) == (0, "")
    assert origin in done.stdout
    assert ("pip install scikit-image" in done.stdout) == bool(hidden)
    assert "starting settings" in done.stdout and "tuned settings" in done.stdout


def test_the_notebook_runs_in_a_real_kernel():
    notebook = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=280).execute(cwd=ROOT / "notebooks")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    reports = [o.data["text/html"] for o in outputs if "text/html" in o.get("data", {})]
    assert len(reports) == 4 and all("<svg" in report for report in reports)
    assert "CPU load against" in reports[0]
    assert "When torch.compile pays" in reports[2]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "The disk cache served" in printed and "Decoded data:" in printed
