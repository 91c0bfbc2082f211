"""The admission policy, on made-up numbers."""

from loadtune.cache.decode.lookup.admission import AdmissionPolicy, CacheState, StopReason
from loadtune.cache.decode.lookup.counts import Counts, WriteCounts

MB = 10**6
ROOM = 1000 * MB
POLICY = AdmissionPolicy(size=ROOM, samples=1000, batch_size=10)


def photos(misses=0, hits=0, decoding=2e-3, hit=2e-4, skips=0, **writes):
    """Counts for results of a megabyte: first the hits, then the misses."""
    counts = Counts(WriteCounts(**writes), skips=skips)
    for _ in range(hits):
        counts.add_hit(hit, decoding, MB)
    for _ in range(misses):
        counts.add_miss(decoding, MB, MB)
    return counts


def judge(counts, policy=POLICY, free_bytes=ROOM, **others):
    batches = int(counts.lookups + counts.skips) // policy.batch_size
    return policy.judge(counts, CacheState(batches, free_bytes, **others))


def test_a_first_epoch_of_misses_is_admitted():
    assert judge(photos(1000, bytes=ROOM / 2)) == (None, True)


def test_what_only_later_jobs_would_read_may_take_a_small_share_of_the_time():
    stream = AdmissionPolicy(ROOM, samples=None, batch_size=10)
    last_epoch = {"is_for_later_jobs": True, "seconds": 100.0}
    assert judge(photos(9000, seconds=5.0), stream, **last_epoch).stopped is None
    assert judge(photos(9000, seconds=7.0), stream, **last_epoch).stopped is StopReason.WRITE_BUDGET


def test_a_decoder_as_fast_as_a_hit_is_given_up():
    assert not POLICY.is_worth_storing(3e-4, MB)
    assert POLICY.is_worth_storing(2e-3, MB)
    assert judge(photos(10, decoding=3e-4)) == (None, True)
    assert judge(photos(100, decoding=3e-4)) == (StopReason.FAST_DECODER, False)


def test_quick_misses_do_not_stop_a_decoder_whose_hits_pay():
    counts = photos(hits=500)
    counts.add(photos(500, decoding=1e-4))
    assert judge(counts) == (None, True)


def test_a_dataset_far_larger_than_the_room_is_given_up_after_a_trial():
    large = AdmissionPolicy(ROOM, samples=11_000, batch_size=10)
    assert judge(photos(40, bytes=40 * MB), large) == (None, True)
    assert judge(photos(70, bytes=70 * MB), large) == (StopReason.TOO_LARGE, False)
    assert judge(photos(70, bytes=70 * MB, skips=9000), large)[0] == StopReason.TOO_LARGE
    fitting = AdmissionPolicy(ROOM, samples=9_000, batch_size=10)
    assert judge(photos(70, bytes=70 * MB), fitting) == (None, True)


def test_a_long_dataset_over_a_few_files_is_admitted():
    long = AdmissionPolicy(ROOM, samples=10**6, batch_size=10)
    assert judge(photos(70, hits=3, bytes=70 * MB), long) == (None, True)


def test_lookups_in_a_full_store_back_off_until_the_next_hit():
    counts = photos(900)
    assert judge(counts, free_bytes=MB // 2) == (StopReason.FULL, False)
    counts.add(photos(5, hits=1))
    assert judge(counts, free_bytes=MB // 2) == (StopReason.FULL, True)


def test_content_that_never_repeats_is_given_up_after_three_passes():
    assert judge(photos(2900)) == (None, True)
    assert judge(photos(3000)) == (StopReason.NO_REPEATS, False)
    assert judge(photos(1000, hits=2000)) == (None, True)
    assert judge(photos(9000), AdmissionPolicy(ROOM, None, 10)) == (None, True)


def test_a_batch_is_at_most_one_pass():
    assert judge(photos(64), AdmissionPolicy(ROOM, samples=5, batch_size=64)) == (None, True)


def test_stalled_writes_pause_admission_until_decoding_has_caught_up():
    iterable = AdmissionPolicy(ROOM, None, 10)
    assert judge(photos(10, seconds=0.5), iterable).stopped is None
    assert judge(photos(500, seconds=4), iterable).stopped == StopReason.SLOW_WRITES
    assert judge(photos(500, seconds=4, skips=1100), iterable) == (None, True)


def test_a_failed_write_stops_admission():
    assert judge(photos(10, failures=1)).stopped == StopReason.WRITE_FAILED


def test_hits_that_turn_slow_are_noticed_and_so_is_their_recovery():
    counts = Counts()
    for hit, verdict in ((2e-4, (None, True)), (5e-3, (StopReason.SLOW_HITS, False))) * 2:
        for _ in range(20):
            counts.add(photos(hits=20, hit=hit))
        assert judge(counts) == verdict


def test_one_long_pause_is_not_taken_for_slow_hits():
    counts = photos(hits=40)
    counts.add_hit(60.0, 2e-3, MB)
    assert judge(counts) == (None, True)


def test_a_closed_cache_is_looked_up_unless_it_is_empty():
    assert judge(Counts(), is_closed=True) == (StopReason.CLOSED, True)
    assert judge(Counts(), is_closed=True, is_empty=True) == (StopReason.CLOSED, False)
