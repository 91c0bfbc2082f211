"""A report tells one story: it advises the settings that it chose, and then what is still to do."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import loadtune
from loadtune import Config
from loadtune.records.config import STOCK_KEYWORDS, label, settings_for, without
from loadtune.records.finding_table import Tag
from loadtune.records.findings import advice_and_code, finding, has_tag
from loadtune.records.record import Lessons, Pick, SamplePart, Savings
from loadtune.records.sample_parts import DECODING
from loadtune.report import wording
from loadtune.result import record_of
from loadtune.search.explain.next_step import with_next_step
from loadtune.search.space import Space
from simulation import loops, simulated_job, simulator
from simulation.simulated_call import call
from simulation.simulator import World
from tests.helpers import codes, flat, found

IMAGES = (32, 3, 8, 8)
DECODING_BOUND = World(4, 0.16, 0.0, 0.004, batches=40, epochs=8, uncached=0.1, shape=IMAGES)
AUGMENTATION_BOUND = replace(DECODING_BOUND, uncached=0.6, tail=0.05)
STEP_BOUND = World(8, 0.04, 0.0, 0.03, batches=40, epochs=3)
# It ends just after the cache is turned on.
BRIEF = World(2, 0.002, 0.0, 0.004, batches=40, epochs=3, launch=0.1, uncached=0.1)
TENSORS = World(4, 0.004, 0.0, 0.001, batches=100, plain=True)

worlds = st.builds(
    World,
    cores=st.sampled_from([2, 4, 8]),
    cpu=st.sampled_from([0.002, 0.04, 0.16]),
    read=st.sampled_from([0.0, 0.0, 0.1]),
    step=st.sampled_from([0.004, 0.03]),
    batches=st.sampled_from([10, 40]),
    epochs=st.sampled_from([1, 3, 8]),
    channels=st.sampled_from([2, 1000]),
    receive=st.sampled_from([0.0005, 0.008]),
    launch=st.sampled_from([0.015, 0.1]),
    slow_every=st.sampled_from([0, 0, 8]),
    slow_seconds=st.just(0.5),
    uncached=st.sampled_from([None, 0.1, 0.6]),
    tail=st.just(0.05),
    shape=st.sampled_from([(), IMAGES]),
)

# For each setting, the words that would ask the user for what it does already.
ALREADY_DONE = {
    "sample_cache": r'allow=\("sample_cache"|once,? and store',
    "decode_cache": r"once,? and store",
    "persistent_workers": r'allow=\("persistent_workers"|pass persistent_workers=True',
    "threads": r'allow=\("threads"',
    "finish_on_device": r"keep images as uint8|narrower types|return uint8",
    "compile_mode": r"Launch fewer kernels: CUDA graphs",
}
NOTHING_CAN_HELP = r"No loader setting can help|nothing left to gain|: nothing [\w ]*faster"


def tuned(world, allow):
    return call(world, noise=0.01, allow=allow)[0]


def tuned_without_a_step(world, allow):
    return call(world, noise=0.01, allow=allow, train_step=None)[0]


def trained(world, allow):
    def loop(job):
        loops.epochs(job, world.batches * world.epochs)

    return simulated_job.run(world, loop, allow=allow, epochs=world.epochs).result


def check_the_code_gives_the_chosen_settings(result):
    chosen = without(result.config, settings_for(result.config, "step"))
    verdict = wording.verdict(record_of(result))
    assert all(part in verdict for part in label(result.config).split(", "))
    (_, code), *_ = wording.snippets(record_of(result))
    if "loadtune.Config" in code:
        names = {"loadtune": loadtune}
        exec(code[: code.index("loadtune.DataLoader")], names)
        assert names["config"] == chosen
    else:
        keywords = eval(code, {"DataLoader": lambda _, **keywords: keywords})
        assert keywords == {name: getattr(chosen, name) for name in STOCK_KEYWORDS}


def check_nothing_done_is_advised(result):
    advice = " ".join(item.advice for item in result.findings)
    for name, words in ALREADY_DONE.items():
        assert not (getattr(result.config, name) and re.search(words, advice))
    assert not ((result.config.prefetch_factor or 0) > 2 and "A deeper prefetch_factor" in advice)


def check_no_gain_is_denied(result):
    has_hint = any(has_tag(item, Tag.HINT) for item in result.findings)
    if has_hint or (result.speedup or 1) > 1:
        assert not re.search(NOTHING_CAN_HELP, flat(result))


def check_the_next_step(result):
    record = record_of(result)
    limit = wording.limit(record)
    if limit is None:
        return
    advice, code = advice_and_code(limit)
    if limit.code == "limit-step":
        assert "torch.profiler.profile" in code
    if limit.code in ("limit-cpu", "limit-cores") and record.stages:
        assert any(stage.name in limit.message for stage in record.stages)
    for hint in result.findings:
        if hint.code == "cache-would-help":
            assert hint.advice in advice or limit.numbers["gain"] >= hint.numbers["gain"]


@settings(max_examples=60)
@given(
    world=worlds,
    job=st.sampled_from([tuned, trained]),
    allow=st.sampled_from([(), "sample_cache"]),
)
@example(world=DECODING_BOUND, job=trained, allow="sample_cache")
@example(world=AUGMENTATION_BOUND, job=trained, allow="sample_cache")
@example(world=BRIEF, job=trained, allow="sample_cache")
@example(world=STEP_BOUND, job=tuned, allow=())
@example(world=TENSORS, job=tuned_without_a_step, allow=())
def test_a_report_agrees_with_itself(world, job, allow):
    result = job(world, allow)
    check_the_code_gives_the_chosen_settings(result)
    check_nothing_done_is_advised(result)
    check_no_gain_is_denied(result)
    check_the_next_step(result)


def diagnosis(result):
    return wording.limit(record_of(result))


@pytest.mark.parametrize("job", [tuned, trained])
def test_with_decoding_cached_it_names_the_transform_that_is_left(job):
    result = job(replace(AUGMENTATION_BOUND, uncached=0.4), "sample_cache")
    limit = diagnosis(result)
    assert result.config.sample_cache
    assert "ColorJitter" in limit.message and "run ColorJitter on the whole batch" in limit.advice
    assert f"{DECODING}, cached" in str(result) and "ColorJitter, cached" not in str(result)


def test_on_a_gpu_it_advises_moving_that_transform_there():
    result = tuned(replace(AUGMENTATION_BOUND, busy=0.004, shape=()), "sample_cache")
    assert "take ColorJitter out of the dataset, and run it on the GPU" in diagnosis(result).advice


def test_few_cores_do_not_hide_the_transform():
    result, _ = call(AUGMENTATION_BOUND, noise=0.01, allow="sample_cache", host_cores=64)
    limit = diagnosis(result)
    assert limit.code == "limit-cores"
    assert "ColorJitter" in limit.advice and "more cores" in limit.advice


def test_the_cache_is_advised_once_where_it_would_keep_the_costliest_part():
    result = tuned(replace(DECODING_BOUND, uncached=0.45, epochs=3), ())
    hint = found(result, "cache-would-help")
    assert diagnosis(result).advice.startswith(hint.advice)
    assert diagnosis(result).numbers["gain"] == hint.numbers["gain"]
    assert flat(result).count(hint.advice) == 1


def test_a_cache_that_is_too_small_leaves_decoding_as_the_limit():
    result, _ = call(DECODING_BOUND, noise=0.01, allow="sample_cache", max_cache="1MB")
    assert result.config.sample_cache == 10**6
    assert DECODING in diagnosis(result).message and "Raise max_cache" in diagnosis(result).advice


@pytest.mark.parametrize("busy", [None, 0.03], ids=["cpu", "gpu"])
@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
def test_the_profile_to_paste_runs(busy, capsys):
    _, code = advice_and_code(diagnosis(tuned(replace(STEP_BOUND, busy=busy), ())))
    assert ("self_device_time_total" in code) is (busy is not None)
    exec(code.replace("...", "torch.ones(3).sum()"), {"torch": torch})
    assert "aten::sum" in capsys.readouterr().out


def refitted(limit_code, config, savings=None, stages=(), **work):
    """The diagnosis in a record that has chosen `config`."""
    record = record_of(tuned(STEP_BOUND, ()))
    work = replace(record.work, **work)
    space = Space(work, record.machine, record.baseline, (), frozenset())
    record = replace(
        record,
        work=work,
        best=Pick(config=config),
        findings=(finding(limit_code, "It is slow.", promise="That gains."),),
        savings=savings,
        stages=tuple(SamplePart(name=name, seconds=seconds) for name, seconds in stages),
    )
    return wording.limit(with_next_step(record, space))


def test_what_is_on_is_not_advised_again():
    graphs = Config(compile=True, compile_mode="cudagraphs")
    assert "outside the CUDA graphs" in refitted("limit-launch", graphs).advice
    as_uint8 = Config(num_workers=2, finish_on_device=True)
    assert "uint8" not in refitted("limit-transfer", as_uint8, float_images=True).advice


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (Config(), "Image.draft"),
        (Config(num_workers=2, decode_cache="1GB"), "Image.draft"),
        (Config(sample_cache="1GB"), "the work of Normalize"),
        (Config(sample_cache="1GB", finish_on_device=True), "run jitter on the"),
    ],
)
def test_each_speed_up_moves_the_advice_on_to_the_next_part(config, words):
    steps = "Resize, Photos.jitter, Normalize"
    savings = Savings(hit=0.001, lessons=Lessons(cuts={steps: 1}, tails={steps: 2}))
    stages = [(DECODING, 5), ("Resize", 4), ("jitter", 2), ("Normalize", 3)]
    limit = refitted("limit-cpu", config, savings, stages, float_images=True, epochs=10)
    assert words in limit.advice and limit.advice.endswith(" That gains.")
    assert (DECODING in limit.message) is (config == Config())


def test_a_transform_is_moved_behind_the_crop_only_if_it_comes_before_it():
    stages = [("GaussianBlur", 5), ("RandomCrop", 1)]
    assert "after the crop" in refitted("limit-cpu", Config(), stages=stages).advice
    assert "after the crop" not in refitted("limit-cpu", Config(), stages=stages[::-1]).advice


def test_a_transforms_name_stays_text():
    limit = refitted("limit-cpu", Config(), stages=[("{odd}\nname", 1)])
    advice, code = advice_and_code(limit)
    assert "run {odd} name on the" in advice and not code


def test_a_live_loader_predicts_what_allowing_the_cache_then_gains():
    world = DECODING_BOUND
    result = trained(world, ())
    before = simulator.job_seconds(world, result.config)
    after = simulator.job_seconds(world, trained(world, "sample_cache").config)
    gain = found(result, "cache-would-help").numbers["gain"]
    assert gain == pytest.approx(before / after, rel=0.2)


def test_a_live_job_that_waits_is_told_if_the_cache_would_not_help():
    world = replace(DECODING_BOUND, uncached=0.97)
    result = trained(world, ())
    assert found(result, "cache-would-not-help").numbers["epochs"] == 50
    long = replace(world, epochs=50)
    after = simulator.job_seconds(long, trained(long, "sample_cache").config)
    assert simulator.job_seconds(long, result.config) < 1.08 * after


@pytest.mark.parametrize(
    ("world", "allow"),
    [
        (replace(STEP_BOUND, uncached=0.1), ()),
        (replace(DECODING_BOUND, uncached=0.97), "sample_cache"),
    ],
)
def test_no_note_that_the_cache_would_not_help_without_a_wait_or_once_it_is_allowed(world, allow):
    assert "cache-would-not-help" not in codes(trained(world, allow))


def test_a_live_job_too_short_for_the_cache_says_what_a_longer_one_would_gain():
    short = replace(DECODING_BOUND, epochs=2, uncached=0.87)
    result = trained(short, ())
    assert "cache-would-help" not in codes(result)
    long = replace(short, epochs=50)
    before = simulator.job_seconds(long, result.config)
    after = simulator.job_seconds(long, trained(long, "sample_cache").config)
    gain = found(result, "cache-needs-epochs").numbers["gain"]
    assert gain == pytest.approx(before / after, rel=0.2)
