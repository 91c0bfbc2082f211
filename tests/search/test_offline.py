"""Whole calls of `autotune` on simulated machines, with a clock that only their work advances."""

from dataclasses import replace

import pytest
import torch

from loadtune import Config
from loadtune.probe.bench import ProbeBench
from loadtune.records.config import stock_part
from loadtune.records.record import Trial
from loadtune.report import trial_table
from loadtune.result import record_of
from loadtune.search.explain import notes
from loadtune.search.model import statistics
from loadtune.search.offline import OfflineSearch
from simulation import simulated_call, simulated_trials, simulator
from simulation.simulated_call import call, worse_regret
from simulation.simulator import MEASURED_JOBS, World, regret
from tests.helpers import codes, flat, found
from tests.outside import Journal

CPU_BOUND = World(cores=8, cpu=0.2, read=0.0, step=0.01)
STEP_BOUND = World(cores=8, cpu=0.0005, read=0.0, step=0.1)


def trained(result):
    return [trial for trial in record_of(result).trials if trial.phase != "sample"]


def test_the_simulator_agrees_with_arithmetic():
    world = World(2, 0.03, 0.02, 0.01, batches=1000, send=0, receive=0, launch=0, boot=0)
    for workers, pace in ((0, 0.06), (1, 0.05), (10, 0.015)):
        seconds = simulator.job_seconds(world, Config(num_workers=workers))
        assert seconds == pytest.approx(1000 * pace, rel=0.06)


@pytest.mark.parametrize(
    ("name", "seconds"),
    [("small", 2.3), ("table", 3.2), ("tiles", 6.2), ("photos-18", 7.2), ("photos-50", 8.0)],
)
def test_the_simulator_agrees_with_a_real_gpu_on_the_best_stock_time(name, seconds):
    assert simulator.best_stock_seconds(MEASURED_JOBS[name]) == pytest.approx(seconds, rel=0.22)


@pytest.mark.parametrize("name", MEASURED_JOBS)
def test_the_measured_jobs(name):
    world = MEASURED_JOBS[name]
    result, seconds = call(world)
    assert worse_regret(world, result) <= 1.05
    assert seconds <= (8 if name in ("table", "tiles") else 16)
    result, seconds = call(world, budget=5)
    assert worse_regret(world, result) <= 1.25 and seconds <= 5


@pytest.mark.slow
def test_200_machines_within_5_percent_and_ahead_of_the_rest():
    worlds = [simulator.random_world(seed) for seed in range(200)]
    calls = [call(world, seed) for seed, world in enumerate(worlds)]
    regrets = [worse_regret(w, result) for w, (result, _) in zip(worlds, calls, strict=True)]
    assert sum(value <= 1.05 for value in regrets) >= 190 and max(regrets) <= 1.25
    assert max(seconds for _, seconds in calls) <= 30
    for rival in (simulated_trials.random_search, simulated_trials.optuna_alone):
        theirs = [regret(w, rival(w, seed, 12)) <= 1.05 for seed, w in enumerate(worlds[:50])]
        assert sum(theirs) < sum(value <= 1.05 for value in regrets[:50])


@pytest.mark.slow
def test_gpu_machines_with_heavy_batches():
    regrets = []
    for seed in range(40):
        world = simulator.random_gpu_world(seed)
        result, seconds = call(world, seed)
        regrets.append(worse_regret(world, result))
        assert seconds <= (22 if world.cpu + world.read <= 1 else 30)
    assert sum(value <= 1.05 for value in regrets) >= 38 and max(regrets) <= 1.25


@pytest.mark.slow
def test_a_budget_of_5_seconds_with_batches_of_up_to_one():
    for seed in range(30):
        world = simulator.random_gpu_world(seed, heaviest=1.0)
        result, seconds = call(world, seed, budget=5)
        assert worse_regret(world, result) <= 1.25 and seconds <= 5


def test_with_no_time_for_a_batch_the_answer_is_predicted_and_says_so():
    result, seconds = call(MEASURED_JOBS["remote"], budget=2)
    assert seconds <= 2 and not trained(result)
    assert worse_regret(MEASURED_JOBS["remote"], result) < 1.25
    assert "is predicted to be" in flat(result).partition("Why:")[0]
    assert found(result, "budget-spent").numbers["budget"] > 2
    assert "GPU time (predicted)" in flat(result)


def test_the_first_trial_is_the_predicted_best_and_even_a_hopeless_baseline_is_timed():
    world = MEASURED_JOBS["photos-50"]
    result, _ = call(world)
    assert regret(world, trained(result)[0].config) < 1.05
    assert Config() in [trial.config for trial in trained(result)]
    true = simulator.job_seconds(world, Config()) / simulator.job_seconds(world, result.config)
    assert not record_of(result).best.predicted and result.speedup == pytest.approx(true, rel=0.1)
    assert "budget-spent" not in codes(result)


def test_a_baseline_that_the_budget_has_no_room_for_gives_a_predicted_speed_up():
    result, seconds = call(MEASURED_JOBS["photos-50"], budget=5)
    assert Config() not in [trial.config for trial in trained(result)] and seconds <= 5
    assert record_of(result).best.predicted and "is predicted to be" in flat(result)


def test_samples_find_full_storage_before_a_round_of_batches_could_end():
    # A round of 64 workers would take 32 s.
    world = World(cores=16, cpu=0.05, read=2.0, step=0.01, channels=4, batch_size=64)
    result, seconds = call(world)
    assert result.config.num_workers <= 12 and regret(world, result.config) < 1.05
    assert trained(result) and seconds < 20


def test_settings_that_differ_only_after_the_workers_share_them(monkeypatch):
    world = replace(MEASURED_JOBS["photos-18"], cpu=0.06, epochs=20, copy=0.02, copy_pinned=0.005)
    pools = []
    open_pool = simulated_call.SimulatedReader
    monkeypatch.setattr(
        simulated_call, "SimulatedReader", lambda *a: pools.append(a[1]) or open_pool(*a)
    )
    result, _ = call(world, noise=0.0)
    first, second = (trial.config for trial in trained(result)[:2])
    assert first.device_prefetch and second == stock_part(first) and second not in pools
    assert result.config.device_prefetch and worse_regret(world, result) < 1.05
    assert record_of(result).without_device.speedup < result.speedup
    assert "If you do not pass device= to result.apply" in flat(result)


@pytest.mark.parametrize("workers", [0, 8])
@pytest.mark.parametrize(("step", "busy"), [(0.2, None), (1.0, None), (0.01, 0.2), (0.01, 0.5)])
def test_a_step_bound_job_is_answered_at_once(workers, step, busy):
    world = replace(STEP_BOUND, busy=busy, step=step)
    result, seconds = call(world, num_workers=workers, noise=0.01)
    assert result.config == result.baseline and seconds <= 3
    assert codes(result)[0] == "limit-step"


def test_nothing_measured_faster_is_said_only_of_what_was_measured():
    alone, _ = call(STEP_BOUND, num_workers=8, noise=0.0)
    assert {trial.config for trial in trained(alone)} == {alone.baseline}
    assert "measured faster" not in flat(alone) and "nothing is predicted" in flat(alone)
    # More workers are tried, and lose on a cliff that the model knows nothing of.
    world = World(3, 0.04, 0.0, 0.01, cliff=2, drop=2)
    compared, _ = call(world, num_workers=2, noise=0.0)
    assert len({trial.config for trial in trained(compared)}) > 1
    assert "nothing measured faster" in flat(compared)


def test_reading_that_hides_behind_the_device_gets_no_workers():
    world = World(12, 0.05, 0.05, 0.016, busy=0.14, batches=175, boot=1.4)
    result, _ = call(world, noise=0.0)
    assert result.config.num_workers == 0
    job = record_of(result).best.job_seconds
    assert job == pytest.approx(simulator.job_seconds(world, result.config), rel=0.03)


def test_one_stalled_trial_does_not_rule_out_workers():
    stalls = Journal()

    def stall_once(host):
        if not stalls and host.made > 6:
            stalls.append(host.sleep(2.0))

    world = World(2, 0.17, 0.0, 0.03, step_on_cpu=True, batches=8, epochs=2, memory=250 * 2**20)
    result, _ = call(world, noise=0.0, on_step=stall_once)
    first, *later = (trial.job_seconds for trial in trained(result))
    assert first > max(later) and regret(world, result.config) < 1.05


@pytest.mark.parametrize("cores", [2, 4])
def test_a_step_that_stalled_while_timed_alone_is_corrected_by_the_trials(cores):
    def stall_until_the_trials(host):
        if host.made <= 6:
            host.work(0.2)

    world = World(cores, 0.04, 0.0, 0.007, step_on_cpu=True, batches=8, epochs=20, uncached=0.05)
    job = {"noise": 0.0, "num_workers": 12, "allow": "sample_cache"}
    result, _ = call(world, on_step=stall_until_the_trials, **job)
    assert record_of(result).costs.step == pytest.approx(world.step, rel=0.1)
    assert result.config.sample_cache


def test_a_gain_within_noise_is_a_tie():
    for seed in range(20):
        assert call(STEP_BOUND, seed, noise=0.01)[0].config == Config()
    assert not statistics.clearly_faster([1.0, 1.3], [0.9, 1.2])
    assert statistics.clearly_faster([1.3, 1.31], [1.2, 1.21])
    assert statistics.clearly_faster([2.8, 8.5, 2.8], [1.5, 1.5, 1.5]), "one wild run"
    assert statistics.clearly_faster([2.8, 2.7, 2.8], [1.5, 8.5, 1.5]), "one of the winner's"


def true_speedup(world, result):
    before = simulator.job_seconds(world, result.baseline)
    return before / simulator.job_seconds(world, result.config)


def test_the_speedup_comes_from_repeated_runs_side_by_side():
    result, _ = call(CPU_BOUND)
    pick = record_of(result).best
    runs = [trial.config for trial in trained(result)]
    assert runs.count(Config()) > 1 and runs.count(pick.config) > 1
    repeats = [config for place, config in enumerate(runs) if config in runs[:place]]
    assert set(repeats[:2]) == {Config(), pick.config}
    assert pick.speedup_error and not pick.predicted
    assert pick.speedup == pytest.approx(true_speedup(CPU_BOUND, result), rel=0.1)


def make_first_trial_lucky(monkeypatch, config, times_as_fast):
    measure = ProbeBench.measure
    luck = {config: times_as_fast}

    def measure_with_luck(bench, configs):
        return [
            replace(trial, job_seconds=trial.job_seconds / luck.pop(trial.config, 1))
            for trial in measure(bench, configs)
        ]

    monkeypatch.setattr(ProbeBench, "measure", measure_with_luck)


def test_the_run_that_won_over_close_rivals_does_not_count_in_the_speedup(monkeypatch):
    world = MEASURED_JOBS["table"]
    without_luck, _ = call(world, noise=0.0)
    make_first_trial_lucky(monkeypatch, without_luck.config, 1.09)
    result, _ = call(world, noise=0.0)
    record = record_of(result)
    assert result.config == without_luck.config
    assert result.speedup == pytest.approx(without_luck.speedup, rel=0.01)
    row = next(row for row in trial_table.rows(record) if row.is_chosen)
    assert row.job == record.best.job_seconds and "timed again" in flat(result)


def test_settings_that_won_only_by_luck_do_not_replace_the_users(monkeypatch):
    world = World(cores=4, cpu=0.06, read=0.0, step=0.01, batches=200)
    monkeypatch.setattr(OfflineSearch, "_compare_finalists", lambda _: None)
    monkeypatch.setattr(
        OfflineSearch,
        "_search",
        lambda search, _: search._experiment.run([Config(num_workers=2)], "given"),
    )
    make_first_trial_lucky(monkeypatch, Config(num_workers=2), 3.0)
    result, _ = call(world, noise=0.0, num_workers=4)
    assert result.config == result.baseline and result.speedup == 1


@pytest.mark.parametrize("seed", range(26, 31))
def test_no_second_answer_is_reported_as_faster_than_the_winner(seed):
    world = replace(simulator.random_world(seed), uncached=0.9, epochs=10)
    record = record_of(call(world, seed, noise=0.1, allow="sample_cache")[0])
    assert (record.stock.speedup or 0) <= max(1, record.best.speedup)


@pytest.mark.parametrize("stalled_step", range(20, 160, 30))
def test_a_stall_in_any_one_trial_spoils_neither_the_pick_nor_its_speedup(stalled_step):
    steps = Journal()

    def stall_once(host):
        steps.append(None)
        if len(steps) == stalled_step:
            host.sleep(0.7)

    world = World(cores=4, cpu=0.06, read=0.0, step=0.01, batches=200)
    result, _ = call(world, noise=0.0, on_step=stall_once)
    assert len(steps) >= stalled_step and result.config.num_workers >= 3
    assert result.speedup == pytest.approx(true_speedup(world, result), rel=0.15)


def test_nothing_wins_untried_while_the_budget_has_room():
    for seed in range(20):
        result, seconds = call(simulator.random_world(seed), seed)
        is_tried = result.config in [trial.config for trial in trained(result)]
        assert is_tried or result.config == result.baseline or seconds > 20


def test_start_up_counts_against_a_short_job():
    spawned = World(cores=12, cpu=0.05, read=0, step=0.01, batches=8, epochs=200, boot=3.0)
    assert call(spawned)[0].config == Config()
    assert call(spawned, allow="persistent_workers")[0].config.persistent_workers


def test_a_baseline_too_costly_to_run_is_predicted():
    result, seconds = call(World(2, 0.01, 0, 0.01, batches=200, boot=3.0), num_workers=64)
    assert result.baseline not in [trial.config for trial in trained(result)]
    assert record_of(result).best.predicted and seconds < 30


def test_a_failing_baseline_is_not_returned_and_has_no_speedup(monkeypatch):
    monkeypatch.setattr(simulator, "fits", lambda world, config: config.num_workers <= 3)
    result, _ = call(CPU_BOUND, num_workers=8)
    assert result.config.num_workers in (2, 3) and result.speedup is None
    assert result.findings[0].severity == "error"


def test_with_no_step_the_fewest_workers_within_10_percent_win():
    world = World(cores=64, cpu=0.001, read=0.05, step=0.0, channels=6, batches=2000)
    assert 5 <= call(world, noise=0.0, train_step=None)[0].config.num_workers <= 7


def test_a_few_slow_samples_get_a_deeper_queue():
    world = World(8, 0.002, 0.0, 0.01, slow_every=10, slow_seconds=0.15, memory=450 * 2**20)
    result, _ = call(world)
    assert result.config.prefetch_factor > 2 and "slow-samples" in codes(result)


def out_of_memory_when(condition):
    def on_step(host):
        if condition(host):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    return on_step


def test_running_out_of_gpu_memory_loses_that_trial_and_no_workers():
    world = replace(MEASURED_JOBS["photos-18"], cpu=0.06, epochs=20, copy=0.02, copy_pinned=0.005)
    second_batch = out_of_memory_when(lambda host: host.gpu.copies[-1][0] is not host.gpu.main)
    result, _ = call(world, on_step=second_batch)
    assert not result.config.device_prefetch and worse_regret(world, result) < 1.05
    assert "device prefetch" in found(result, "gpu-memory").message
    assert "worker-failure" not in codes(result)


@pytest.mark.parametrize("failing_step", [0, 3, 25, 40, 70])
def test_the_call_survives_running_out_of_gpu_memory_at_any_step(failing_step):
    steps = iter(range(10**6))
    world = MEASURED_JOBS["tiles"]
    once = out_of_memory_when(lambda host: next(steps) == failing_step)
    result, _ = call(world, on_step=once, num_workers=6, pin_memory=True)
    assert worse_regret(world, result) < 1.1 and result.speedup is not None


def test_noise_is_reported():
    def runs(*seconds, **rest):
        return [Trial(config=Config(), job_seconds=value, **rest) for value in seconds]

    assert notes.noise_finding(runs(1.0, 1.02)) is None
    assert "differed" in notes.noise_finding(runs(1.0, 1.5)).message
    assert "Other programs" in notes.noise_finding(runs(1.0, others_load=0.5)).message


def test_bursts_do_not_bias_the_windows():
    arrivals = [float(index // 4) for index in range(17)]
    assert statistics.block_means(arrivals, unit=4) == [0.25] * 4


@pytest.mark.parametrize(("name", "gain"), [("small", 3.5), ("photos", 2.3), ("remote", 3)])
def test_levers_that_multiply_are_found_together(name, gain):
    world = simulator.LONG_JOBS[name]
    result, took = call(world, allow="sample_cache")
    assert result.config.sample_cache and result.config.across_epochs and took < 15
    assert result.config.finish_on_device or name == "small"
    ours = simulator.job_seconds(world, result.config)
    assert simulator.best_kept_seconds(world) > gain * ours
