"""Sizes are printed in the form in which they are accepted."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadtune
from loadtune import Config
from loadtune.records import storage, units
from loadtune.records.record import Pick
from loadtune.report import wording
from tests.conftest import FIXTURE

RECORD = storage.read_record(FIXTURE)
sizes = st.integers(1, 10**14)


def test_a_config_takes_sizes_as_text():
    config = Config(num_workers=1, sample_cache="4GB", decode_cache="512 MiB")
    assert config == Config(num_workers=1, sample_cache=4 * 10**9, decode_cache=2**29)
    assert 'sample_cache="4GB"' in repr(config)
    assert eval(repr(config)) == config


@pytest.mark.parametrize("value", [-1, 0.5, True, None, "lots", "-1GB"])
def test_a_bad_size_is_named_with_an_example(value):
    with pytest.raises(loadtune.LoadtuneError, match=r'sample_cache must be .* such as "4GB"'):
        Config(sample_cache=value)


def config_code(size):
    record = replace(RECORD, best=Pick(config=Config(sample_cache=size)))
    _, code = wording.snippets(record)[0]
    return code.splitlines()[0]


def test_the_code_to_paste_gives_a_size_as_text():
    assert config_code(509_607_936) == 'config = loadtune.Config(sample_cache="510MB")'


@given(sizes)
def test_the_code_to_paste_never_shrinks_the_cache(size):
    names = {"loadtune": loadtune}
    exec(config_code(size), names)
    assert size <= names["config"].sample_cache < size + units.MEGABYTE


@given(sizes)
def test_a_size_in_a_report_can_be_passed_back(size):
    assert units.size_in_bytes("max_cache", units.size(size)) == pytest.approx(size, rel=0.051)
