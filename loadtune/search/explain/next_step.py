"""Fits a record's advice to the settings that it chose.

A live loader adds its caches to the settings only after the diagnosis is made. So advice that
depends on the settings is chosen here, from the finished record.
"""

from dataclasses import replace

from loadtune.records import sample_parts
from loadtune.records.config import DEFAULT_PREFETCH, changes_sample_cost, is_allowed
from loadtune.records.findings import Finding, finding, has_usual_advice, with_advice_for, with_code
from loadtune.records.record import Record, SamplePart
from loadtune.records.sample_parts import COLLATING, DECODING, READING
from loadtune.records.units import percent
from loadtune.search.explain.diagnosis import WORTH_A_MENTION
from loadtune.search.space import Space

# The transforms of torchvision and albumentations whose cost grows with the size of the file.
_RESIZING = ("Resize", "RandomResizedCrop", "RandomResize", "LongestMaxSize", "SmallestMaxSize")
# Those that only turn an image into floats.
_CONVERTING = ("ToTensor", "ToDtype", "ConvertImageDtype", "Normalize", "ToFloat")

_PROFILE_THE_STEP = """\
with torch.profiler.profile() as prof:
    ...  # A few training steps.
print(prof.key_averages().table(sort_by="self_{processor}_time_total"))"""


def with_next_step(record: Record, space: Space) -> Record:
    """Returns `record` with advice that names what is left to do under its best settings."""
    findings = tuple(_fitted(item, record, space) for item in record.findings)
    return replace(record, findings=findings)


def _fitted(item: Finding, record: Record, space: Space) -> Finding:
    config = record.best.config
    if item.code in ("limit-cpu", "limit-cores"):
        return _about_the_costliest_part(item, record, space)
    if not has_usual_advice(item):
        return item
    if item.code in ("limit-step", "limit-launch"):
        return _about_the_step(item, record)
    if item.code == "limit-transfer" and config.finish_on_device:
        return with_advice_for(item, "already-uint8")
    if item.code == "limit-transfer" and record.work.float_images:
        return with_advice_for(item, "images")
    if item.code == "slow-samples" and (config.prefetch_factor or 0) > DEFAULT_PREFETCH:
        return with_advice_for(item, "already-deeper")
    return item


def _about_the_step(limit: Finding, record: Record) -> Finding:
    if limit.code == "limit-launch" and record.best.config.compile_mode:
        limit = with_advice_for(limit, "already-graphs")
    elif limit.code == "limit-launch" and not is_allowed("compile_mode", record.work.allow):
        limit = with_advice_for(limit, "graphs-not-allowed")
    # Launches are the host's work, so the CPU's times show where they come from.
    is_on_gpu = record.work.on_cuda and limit.code == "limit-step"
    code = _PROFILE_THE_STEP.format(processor="device" if is_on_gpu else "cpu")
    return with_code(limit, code)


def _about_the_costliest_part(limit: Finding, record: Record, space: Space) -> Finding:
    parts = [part for part in record.stages if part.name != READING and part.seconds]
    if not parts or sample_parts.are_all_skipped(record.best.config):
        return limit
    costliest = max(parts, key=lambda part: part.seconds * _share_left(part, record, space))
    # A line break in a name would turn the rest of the advice into code to paste.
    name = " ".join(costliest.name.split())
    share = percent(costliest.seconds / sum(part.seconds for part in parts))
    if changes_sample_cost(record.best.config):
        sentence = f"The costliest part left is {name}: {share} of a sample before speed-ups."
    else:
        sentence = f"The costliest part is {name}: {share} of a sample's CPU time."
    limit = replace(limit, message=f"{limit.message} {sentence}")
    if not has_usual_advice(limit):
        return limit
    hint = _finding_of(record, "cache-would-help")
    if hint is not None:
        savings = record.savings
        keeps_it = savings is not None and sample_parts.fits_the_cache(costliest.name, savings)
        # Where the gains are alike, one argument is less work than a change to the dataset.
        gains_as_much = WORTH_A_MENTION * hint.numbers["gain"] >= limit.numbers["gain"]
        if keeps_it or gains_as_much:
            return _with_advice_of(hint, limit)
    return with_advice_for(limit, _way_out(costliest.name, record), part=name)


def _share_left(part: SamplePart, record: Record, space: Space) -> float:
    """The share of the job's samples for which the chosen settings still run this part."""
    config = record.best.config
    if sample_parts.is_on_device(part.name, config, record.savings):
        return 0.0
    later_epochs = 1 - 1 / space.work.epoch_count
    if sample_parts.is_cached(part.name, config, record.savings):
        partial = _finding_of(record, "cache-partial")
        return 1 - later_epochs * (partial.numbers["share"] if partial else 1.0)
    if part.name != DECODING or not config.decode_cache:
        return 1.0
    if usage := _finding_of(record, "decode-cache"):
        return 1 - usage.numbers["hits"] / usage.numbers["calls"]
    if space.facts.gains is None or not record.work.samples:
        return 1 - later_epochs
    shares = space.facts.gains.cached_shares(record.work.samples, config.decode_cache, disk_bytes=0)
    return 1 - later_epochs * shares.decoded


def _way_out(part: str, record: Record) -> str:
    """The cause in the table of findings whose advice makes this part cheaper."""
    work = record.work
    if sample_parts.is_cached(part, record.best.config, record.savings):
        return "cache-too-small" if _finding_of(record, "cache-partial") else "first-epoch"
    if part == COLLATING:
        return "collating"
    if part in _RESIZING or (part == DECODING and work.float_images):
        return "large-images"
    if part == DECODING:
        return "dataset-code"
    if part in _CONVERTING and work.float_images and not record.best.config.finish_on_device:
        return "converting"
    if work.on_cuda:
        return "transform-to-gpu"
    return "before-crop" if _comes_before_a_crop(part, record) else "transform"


def _comes_before_a_crop(part: str, record: Record) -> bool:
    names = [stage.name for stage in record.stages]
    later = names[names.index(part) + 1 :]
    return any(name in _RESIZING or name.endswith("Crop") for name in later)


def _with_advice_of(hint: Finding, limit: Finding) -> Finding:
    """`limit` with the advice and the gain of `hint`, which the report then leaves out."""
    return finding(
        limit.code,
        limit.message,
        cause="blocked",
        fill={"remedy": hint.advice},
        promise=hint.message,
        **(limit.numbers | hint.numbers),
    )


def _finding_of(record: Record, code: str) -> Finding | None:
    return next((item for item in record.findings if item.code == code), None)
