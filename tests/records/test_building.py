"""The one function that builds a record."""

from loadtune import Config, levers
from loadtune.records.findings import Hazard, finding
from loadtune.records.record import Machine, Work
from loadtune.search.explain.record import build_record, with_findings
from loadtune.search.space import Space

OWN = Config(num_workers=2)
SHARED_FILE = Hazard(finding("shared-file", "It shares a file."), max_workers=0)


def space_of(own, cores=4, **work):
    """The counts of workers for a job with a step, whose user has the settings `own`."""
    work = Work(dataset="Any", has_step=True, **{"epoch_batches": 300, "epochs": 1} | work)
    machine = Machine(cores=cores, host_cores=cores, start_method="fork")
    return Space(work, machine, own, levers.LEVERS, frozenset({"num_workers", "prefetch_factor"}))


def severities(record):
    return [(item.code, item.severity) for item in record.findings]


def test_a_hazard_that_the_users_settings_meet_leads_and_moves_the_pick():
    space = space_of(OWN)
    space.rule_out(SHARED_FILE)
    given = ["noisy", "shm-limit", "limit-cpu", "noisy"]
    findings = [finding(code, f"Number {number}.") for number, code in enumerate(given)]
    record = build_record("watch", space, [None, *findings])
    assert severities(record) == [
        ("shared-file", "error"),
        ("limit-cpu", "info"),
        ("shm-limit", "warning"),
        ("noisy", "info"),
    ]
    assert record.findings[-1].message == "Number 0."
    assert record.baseline == OWN and record.best.config == record.stock.config == Config()


def test_an_ignored_finding_is_a_note_even_if_it_is_added_later():
    space = space_of(OWN, ignore=("shared-file", "shm-limit"))
    space.rule_out(SHARED_FILE)
    record = with_findings(build_record("live", space), finding("shm-limit", "It is full."), None)
    assert severities(record) == [("shared-file", "info"), ("shm-limit", "info")]
    assert record.best.config == OWN
