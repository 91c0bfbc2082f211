"""How a loop's passes over a loader are counted."""

from loadtune.measure.passes import PassCounter


def test_a_pass_is_whole_if_it_reaches_the_end_or_the_loaders_length():
    counter = PassCounter(epoch_batches=4)
    for batches, is_exhausted in ((3, True), (4, False), (1, False), (0, False)):
        each = counter.begin()
        each.batches = batches
        counter.end(each, is_exhausted)
    passes = counter.so_far()
    assert (passes.begun, passes.batches, passes.whole, passes.whole_batches) == (3, 8, 2, 7)


def test_a_pass_counts_while_it_is_open_and_only_once():
    counter = PassCounter(epoch_batches=None)
    each = counter.begin()
    each.batches = 2
    assert (counter.so_far().begun, counter.so_far().whole) == (1, 0)
    counter.end(each, is_exhausted=True)
    counter.end(each, is_exhausted=False)
    assert (counter.so_far().begun, counter.so_far().whole) == (1, 1)
