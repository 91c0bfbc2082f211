import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from loadtune.kernels.gate import COMPARE_EVERY, FIRST_COMPARED
from loadtune.kernels.pillow.images import noise
from loadtune.kernels.pillow.resize import Resize
from loadtune.kernels.pillow.to_bytes import ToBytes
from tests.kernels.conftest import assert_same_image

IMAGE = noise("RGB", (150, 120))
PACKED = IMAGE.tobytes()


class OtherBuild(ToBytes):
    """Differs from the library while `differs` is set."""

    differs = False

    def run(self, source):
        return b"other" if self.differs else super().run(source)


def test_nothing_is_compiled_until_the_library_has_cost_as_much(install, monkeypatch):
    monkeypatch.setattr("loadtune.kernels.gate.start_seconds", lambda: 0)
    wanted = []
    kernel = ToBytes()
    kernel.setup_seconds = 1e6
    gate = install(kernel, lambda: wanted.append(True))
    noise("L", (150, 120)).tobytes()
    assert not gate.is_called
    assert IMAGE.tobytes() == PACKED
    assert gate.is_called and not gate.is_ready and not wanted

    kernel.setup_seconds = 0
    assert [IMAGE.tobytes() for _ in range(6)] == [PACKED] * 6
    assert (gate.calls_served, wanted) == (5, [True])


def test_a_library_with_other_pixels_is_found_before_use(install, monkeypatch):
    new = Image.Image._new
    gate = install(Resize())
    original = gate._original

    def less_precise(*arguments):
        result = original(*arguments)
        return new(result, result.point(lambda level: level & ~1).im)

    monkeypatch.setattr(gate, "_original", less_precise)
    assert not gate.prepare()
    assert "another result on an example" in gate.disabled_because
    assert_same_image(IMAGE.resize((64, 64)), original(IMAGE, (64, 64)))
    assert gate.calls_served == 0


def test_examples_that_would_start_threads_wait_for_a_real_call(install):
    kernel = OtherBuild()
    kernel.differs = True
    kernel.examples_start_threads = lambda: True
    gate = install(kernel)
    assert gate.prepare()
    assert IMAGE.tobytes() == PACKED
    assert "another result on an example" in gate.disabled_because


@pytest.mark.parametrize("agreeing", [0, FIRST_COMPARED - 1, COMPARE_EVERY])
def test_a_difference_on_a_real_call_turns_the_kernel_off_for_good(install, agreeing):
    kernel = OtherBuild()
    gate = install(kernel)
    assert gate.prepare()
    for _ in range(agreeing):
        IMAGE.tobytes()
    kernel.differs = True
    assert [IMAGE.tobytes() for _ in range(9)] == [PACKED] * 9
    assert "real call" in gate.disabled_because
    assert not gate.prepare()
    assert gate.calls_served == agreeing


def test_the_library_answers_if_the_kernel_fails(install):
    kernel = ToBytes()
    gate = install(kernel)
    gate.prepare()
    kernel.run = lambda source: 1 / 0
    assert IMAGE.tobytes() == PACKED
    assert "ZeroDivisionError" in gate.disabled_because


def test_errors_are_the_librarys(install):
    file = io.BytesIO()
    IMAGE.save(file, "JPEG")
    gate = install(Resize())
    gate.prepare()
    with pytest.raises(OSError, match="truncated"):
        Image.open(io.BytesIO(file.getvalue()[:2000])).resize((64, 64))
    with pytest.raises(TypeError, match=r"resize\(\) got an unexpected keyword"):
        IMAGE.resize((64, 64), antialias=True)
    with pytest.raises(ValueError, match="box can't exceed"):
        IMAGE.resize((64, 64), box=(0, 0, 999, 50))
    assert gate.is_ready


def test_a_call_that_the_user_has_patched_is_neither_replaced_nor_called(install, monkeypatch):
    def theirs(*arguments):
        raise AssertionError

    monkeypatch.setattr(Image.Image, "resize", theirs)
    gate = install(Resize())
    assert not gate.prepare()
    assert Image.Image.resize is theirs
    assert gate.disabled_because is None


def test_threads_share_a_kernel_from_before_it_is_compiled(install):
    sizes = [(40 + index % 50, 90 - index % 37) for index in range(400)]
    expected = [IMAGE.resize(size).tobytes() for size in sizes]
    kernel = Resize()
    kernel.setup_seconds = -1
    gate = install(kernel)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            assert list(pool.map(lambda size: IMAGE.resize(size).tobytes(), sizes)) == expected
    assert gate.is_ready and gate.calls_served
