import functools

import pytest

from loadtune.kernels import gate
from loadtune.kernels.gate import Gate


@functools.cache
def ready(kind):
    """A kernel that is compiled and checked, with the library's function. Nothing is patched."""
    checked = Gate(kind())
    assert checked.prepare(), checked.off_because
    return checked.kernel, checked._find_library()


def both(kind, *args, **kwargs):
    """The kernel's result, or None if it leaves the call to the library; and the library's."""
    kernel, library = ready(kind)
    accepted = kernel.accept(*args, **kwargs)
    ours = None if accepted is None else kernel.run(*accepted)
    return ours, library(*args, **kwargs)


def assert_same_image(ours, theirs):
    assert ours is not None, "the kernel did not run"
    assert (type(ours), ours.mode, ours.size) == (type(theirs), theirs.mode, theirs.size)
    assert (ours.info, ours.readonly, ours.format) == (theirs.info, theirs.readonly, theirs.format)
    assert ours.tobytes() == theirs.tobytes()
    if ours.mode == "RGB":
        assert ours.tobytes("raw", "RGBX") == theirs.tobytes("raw", "RGBX")


@pytest.fixture
def install(monkeypatch):
    """Puts a new gate before one call, until the test ends."""

    def patch(owner, name, wrap):
        monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))

    def install(kernel, on_wanted=lambda: None):
        installed = Gate(kernel)
        installed.install(on_wanted)
        return installed

    monkeypatch.setattr(gate, "patch", patch)
    return install
