"""The table of findings: each code's severity, advice, brief form and tags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from loadtune.records.errors import LONG_SOCKET_PATH, NO_DESCRIPTORS, NO_DESCRIPTORS_TO_PIN

Severity = Literal["error", "warning", "info"]


class Tag(Enum):
    """A property that several codes share. Code tests for a tag, and keeps no list of codes."""

    # What limits the job. A report with timings has exactly one of these.
    LIMIT = auto()
    # A limit that lies in making samples, so the report shows where a sample's time goes.
    DATASET_LIMIT = auto()
    # Reading has effects that count, or depends on where it is done.
    STATEFUL = auto()
    # The samples are changed, even where tuning lets the user's own settings stand.
    SPOILS_SAMPLES = auto()
    # It rules out only what tuning would try, and casts no doubt on the user's own settings.
    TRIALS_ONLY = auto()
    # An iterable dataset is not known to be safe at another count of workers.
    UNPROVEN_COUNT = auto()
    # The search was cut short, so its answer is not worth saving for reuse.
    UNFINISHED = auto()
    # It suggests allowing a lever, and has that lever's predicted `gain` among its numbers.
    HINT = auto()
    # It can undo the advice of `loadtune run`, or add to it, and so is printed beside it.
    QUALIFIES_ADVICE = auto()


@dataclass(frozen=True)
class FindingKind:
    """One row of the table.

    Advice is one line, and any lines after that are code to paste. It is a format string, which
    `finding` fills in.
    """

    severity: Severity
    advice: str
    # Better advice, where the cause is known.
    by_cause: Mapping[str, str] = field(default_factory=dict)
    # For a cause that `by_cause` does not name, if `advice` would not fit.
    for_other_causes: str | None = None
    # The text report prints only this for a note that asks nothing of most users.
    brief: str | None = None
    tags: tuple[Tag, ...] = ()

    def advice_for(self, cause: str | None) -> str:
        if not cause:
            return self.advice
        return self.by_cause.get(cause) or self.for_other_causes or self.advice


_LAUNCH_LESS = "Launch fewer kernels: CUDA graphs, a fused optimizer or a larger batch."
_SEE_LAUNCHES = "torch.profiler shows where they come from."
_MORE_CORES = "more cores (docker --cpus, sbatch --cpus-per-task, taskset)."
_RAISE_SHM = "Raise shared memory (docker run --shm-size=8g, or --ipc=host)."
_RAISE_ULIMIT = (
    "Raise the limit (ulimit -n 65535, docker --ulimit nofile=65535), and clone tensors that you "
    "keep from a batch."
)
_SHORTEN_TMPDIR = "Set TMPDIR to a folder with a shorter path, such as /tmp."
_CRASH = (
    "Native code crashed in it. A library that was set up before the fork, such as CUDA, can do "
    'that: try multiprocessing_context="spawn".'
)
_SIGNALLED = "Something outside loadtune sent that signal, such as a scheduler or a limit."

# Faster settings exist, and `remedy` is the advice of the finding that keeps them out.
_BLOCKED = {"blocked": "{remedy}"}
# By the kind of the costliest part of a sample, whose name is `part`.
_CHEAPER_SAMPLES = {
    "large-images": "Make samples cheaper: save the images at about the size that training "
    "needs, or open JPEGs at a reduced size with Pillow's Image.draft.",
    "dataset-code": "Make samples cheaper: find the dataset's slow lines with "
    'cProfile.run("list(zip(range(100), dataset))", sort="cumtime").',
    "converting": "Make samples cheaper: return uint8 images, and do the work of {part} on the "
    "whole batch, in the step.",
    "transform-to-gpu": "Make samples cheaper: take {part} out of the dataset, and run it on the "
    "GPU in the step. torchvision.transforms.v2 treats a whole batch alike; kornia.augmentation "
    "varies by sample.",
    "before-crop": "Make samples cheaper: run {part} after the crop or resize, on fewer pixels. "
    "That changes the samples a little.",
    "transform": "Make samples cheaper: run {part} on the whole batch in the step; or, if it is "
    "an augmentation, on only some samples, with RandomApply.",
    "collating": "Make samples cheaper to collate: return a few tensors or arrays of a fixed "
    "shape, not lists of numbers.",
    "first-epoch": "That runs only in the first epoch, which fills the cache. Smaller files "
    "would shorten it.",
    "cache-too-small": "That runs for each sample that the cache has no room for. Raise max_cache "
    "or the memory limit.",
}
_NO_DESCRIPTORS = {NO_DESCRIPTORS: _RAISE_ULIMIT, NO_DESCRIPTORS_TO_PIN: _RAISE_ULIMIT}
# By the values of `Trial.cause`. Any other is the name of a signal.
_LOST_READER = {
    **_NO_DESCRIPTORS,
    LONG_SOCKET_PATH: _SHORTEN_TMPDIR,
    "SIGKILL": "The system does that when memory runs out. Raise the memory limit (docker "
    "--memory, sbatch --mem), or use fewer workers.",
    "SIGBUS": f"Shared memory ran out, or a memory-mapped file shrank. {_RAISE_SHM}",
    "SIGABRT": _CRASH,
    "SIGSEGV": _CRASH,
    "SIGILL": _CRASH,
    "SIGFPE": _CRASH,
    "exit": "The dataset or one of its libraries ended the process. Its output above may say why.",
    "hang": "Look for a read with no time-out, or for threads or a lock from before the fork. "
    'Make those anew in each worker, or try multiprocessing_context="spawn".',
    "pinning": "Until that error is fixed, use pin_memory=False.",
}

KINDS = {
    # What limits the job.
    "limit-step": FindingKind(
        "info",
        "Make the step faster. torch.profiler shows where its time goes.",
        by_cause=_BLOCKED,
        tags=(Tag.LIMIT,),
    ),
    "limit-launch": FindingKind(
        "info",
        f"{_LAUNCH_LESS} {_SEE_LAUNCHES}",
        by_cause={
            **_BLOCKED,
            "graphs-not-allowed": "Launch fewer kernels: give autotune a model and "
            f'allow=("cuda_graphs",), to have CUDA graphs tried and checked. {_SEE_LAUNCHES}',
            "already-graphs": "Launch fewer kernels outside the CUDA graphs: use a fused "
            f"optimizer or a larger batch. {_SEE_LAUNCHES}",
        },
        tags=(Tag.LIMIT,),
    ),
    "limit-cpu": FindingKind(
        "info",
        "Make samples cheaper: store smaller files, or move transforms to the GPU.",
        by_cause={
            **_BLOCKED,
            **_CHEAPER_SAMPLES,
            "only-indexing": "Pass model and step, to see what limits the whole job.",
        },
        tags=(Tag.LIMIT, Tag.DATASET_LIMIT),
    ),
    "limit-storage": FindingKind(
        "info",
        "Pass cache_dir to keep copies on a local disk, or pack small files into larger ones.",
        by_cause={
            **_BLOCKED,
            "has-cache-dir": "Where the disk cache does not serve them, copy the files to a local "
            "disk, or pack small ones into larger ones.",
        },
        tags=(Tag.LIMIT, Tag.DATASET_LIMIT),
    ),
    "limit-startup": FindingKind(
        "info",
        "Start workers less often: pass persistent_workers=True if nothing changes the dataset "
        "between epochs, or make each epoch longer.",
        by_cause={
            **_BLOCKED,
            "paid-once": "Start-up is paid only at first, so it matters less to a longer job.",
        },
        tags=(Tag.LIMIT,),
    ),
    "limit-transfer": FindingKind(
        "info",
        "Send less between processes: use narrower types, and return few tensors per sample.",
        by_cause={
            "images": "Send less between processes: keep images as uint8, and convert them in the "
            "step.",
            "already-uint8": "Send less between processes: crop or resize in the dataset, and "
            "return few tensors per sample.",
        },
        tags=(Tag.LIMIT,),
    ),
    "limit-cores": FindingKind(
        "info",
        f"Ask for {_MORE_CORES}",
        by_cause={
            **_BLOCKED,
            **{
                cause: f"{advice} Or ask for {_MORE_CORES}"
                for cause, advice in _CHEAPER_SAMPLES.items()
            },
        },
        tags=(Tag.LIMIT, Tag.DATASET_LIMIT),
    ),
    # Warnings: hazards, and limits of the machine.
    "shared-file": FindingKind(
        "warning",
        "Open the file in __getitem__, or on first use in each worker; or read it with os.pread "
        "or a memory map.",
    ),
    "shared-connection": FindingKind(
        "warning", "Connect on first use in each worker, not in __init__."
    ),
    "dataset-mutates": FindingKind(
        "warning",
        "Copy before you change: x = self.data[i].clone(), or x = x - mean.",
        tags=(Tag.STATEFUL, Tag.TRIALS_ONLY),
    ),
    "order-dependent": FindingKind(
        "warning",
        "Make __getitem__ depend on its index alone, or use an IterableDataset that shards by "
        "worker.",
        tags=(Tag.STATEFUL,),
    ),
    "private-generator": FindingKind(
        "warning",
        "Use the global generators (torch.rand, random, np.random), or reseed the generator "
        "in worker_init_fn from get_worker_info().seed.",
        by_cause={
            "reseedable": "Pass worker_init_fn=seed_worker:\n{code}",
            "stock-only": "That is in torch's loader. loadtune's seeds it for each batch, so "
            "train with result.apply(loader).",
        },
        tags=(Tag.SPOILS_SAMPLES,),
    ),
    "shared-state": FindingKind(
        "warning",
        "Pass such values in the batch, or do that work in the loop. If workers may miss it, pass "
        'ignore=("shared-state",).',
        tags=(Tag.STATEFUL,),
    ),
    "writes-files": FindingKind(
        "warning",
        "Prepare such files before training, or write under a unique name from tempfile. If "
        'several readers may do this at once, pass ignore=("writes-files",).',
        tags=(Tag.UNFINISHED,),
    ),
    "same-seed": FindingKind(
        "warning", "Seed from get_worker_info().seed, which differs for each worker and epoch."
    ),
    "needs-workers": FindingKind(
        "warning",
        "To run without workers too, handle get_worker_info() being None and do the set-up on "
        "first use.",
        by_cause={
            **_NO_DESCRIPTORS,
            "fixed-seed": "If epochs are not meant to be alike, seed from get_worker_info().seed.",
            "timeout": "Leave out timeout to run without workers too.",
        },
        tags=(Tag.STATEFUL, Tag.TRIALS_ONLY),
    ),
    "samples-differ": FindingKind(
        "warning",
        "Pass what the dataset needs to its constructor. A spawned worker does not see globals "
        "set under the __main__ guard.",
    ),
    "workers-fail": FindingKind(
        "warning",
        "Fix that error to use workers.",
        by_cause=_LOST_READER,
        for_other_causes=_SIGNALLED,
    ),
    "unpicklable-dataset": FindingKind(
        "warning",
        "Define it with def or class at the top level of an importable .py file, and open handles "
        "on first use.",
        by_cause=_NO_DESCRIPTORS,
    ),
    "unpicklable-batch": FindingKind(
        "warning",
        "Return tensors, arrays, numbers, strings or top-level classes.",
        by_cause=_LOST_READER,
        for_other_causes=_SIGNALLED,
    ),
    "long-temp-folder": FindingKind("warning", _SHORTEN_TMPDIR),
    "batch-changes": FindingKind(
        "warning",
        "Give the batch class pickling and a pin_memory method that keep it whole.",
        tags=(Tag.SPOILS_SAMPLES,),
    ),
    "no-main-guard": FindingKind(
        "warning", 'Put the script\'s work under: if __name__ == "__main__":'
    ),
    "daemon-process": FindingKind(
        "warning",
        "Start the job with concurrent.futures.ProcessPoolExecutor or a non-daemon Process to use "
        "workers.",
    ),
    "device-data": FindingKind(
        "warning", "Keep the dataset and collate_fn on the CPU, and move batches in the loop."
    ),
    "duplicate-samples": FindingKind(
        "warning", "In __iter__, use get_worker_info() to give each worker its own share."
    ),
    "few-shards": FindingKind("warning", "Split the data into more shards to use more workers."),
    "samples-change": FindingKind(
        "warning", "Shard so that every sample goes to exactly one worker, whatever the count."
    ),
    "order-changes": FindingKind(
        "warning", "If the order matters, as in a time series, keep your own num_workers."
    ),
    "drop-last-loss": FindingKind(
        "warning", "Set drop_last=False, or make each shard a multiple of the batch size."
    ),
    "unverified-shards": FindingKind(
        "warning",
        "If each sample goes to exactly one worker at any count, set num_workers yourself. A "
        "larger budget lets loadtune check a whole epoch.",
        by_cause={
            "check": "Raise --budget to compare one.",
        },
        tags=(Tag.UNPROVEN_COUNT,),
    ),
    "unrecoverable-stream": FindingKind(
        "warning",
        "Set num_workers yourself, or do the random work in the loop.",
        tags=(Tag.UNPROVEN_COUNT,),
    ),
    "too-slow": FindingKind(
        "warning",
        "Raise budget, or tune on a Subset. If samples are quick, the fork has left a library "
        'waiting: try multiprocessing_context="spawn".',
        by_cause={
            "budget": "Raise budget, or tune on a Subset.",
        },
        tags=(Tag.UNFINISHED,),
    ),
    "too-large-to-copy": FindingKind(
        "warning",
        "Tune on a smaller dataset of the same kind, or use a memory map.",
        tags=(Tag.UNFINISHED,),
    ),
    "worker-failure": FindingKind(
        "warning",
        "Fix that error to use more workers. Storage may accept only a few readers.",
        by_cause=_LOST_READER,
        for_other_causes=_SIGNALLED,
    ),
    "memory-limit": FindingKind(
        "warning",
        "Raise the memory limit (docker --memory, sbatch --mem), or keep records in NumPy or "
        "Arrow arrays, which workers share.",
    ),
    "shm-limit": FindingKind("warning", _RAISE_SHM),
    "descriptor-limit": FindingKind("warning", _RAISE_ULIMIT),
    # Notes.
    "assumed-batch-size": FindingKind(
        "info",
        "Pass batch_size to measure your own.",
        brief="A batch size was assumed. Pass batch_size.",
    ),
    "delivery-only": FindingKind(
        "info",
        "Pass model and step to measure the whole job.",
        brief="Only delivery was timed. Pass model and step.",
    ),
    "job-length": FindingKind(
        "info",
        "Pass epochs or steps to score your own job.",
        brief="The job's length was assumed. Pass epochs or steps.",
    ),
    "dataset-caches": FindingKind(
        "info",
        "Fresh workers lose the cache each epoch; 0 workers and persistent workers keep it.",
        brief="The dataset keeps what it reads; that is scored.",
        tags=(Tag.QUALIFIES_ADVICE,),
    ),
    "keeps-state": FindingKind(
        "info",
        "Nothing to do. Reading stays in workers, where you have it.",
        brief="Reading keeps state, so it stays in workers.",
        tags=(Tag.STATEFUL,),
    ),
    "lazy-handle": FindingKind(
        "info",
        "Read no sample in the main process before workers start, or they will share the handle.",
        brief="Read no sample before the workers start.",
    ),
    "library-threads": FindingKind(
        "info",
        "Limit the library to one thread in worker_init_fn, for instance cv2.setNumThreads(0).",
    ),
    "workers-one-core": FindingKind(
        "info",
        "Remove the CPU binding (KMP_AFFINITY, OMP_PROC_BIND, or os.sched_setaffinity in "
        "worker_init_fn).",
    ),
    "step-crowded": FindingKind(
        "info",
        "Leave the workers some cores with torch.set_num_threads, and tune again.",
        by_cause={
            "threads-help": "Call torch.set_num_threads({threads:.0f}): in a trial with {config}, "
            "the step took {step}, and the job was {gain:.2f} times as fast.",
            "threads-do-not-help": "torch.set_num_threads({threads:.0f}) does not help: in a "
            "trial with {config}, the step took {step}, but the job was no faster.",
        },
    ),
    "slow-samples": FindingKind(
        "info",
        "Find and shrink the slow samples. A deeper prefetch_factor hides part of the wait and "
        "keeps the order.",
        by_cause={"already-deeper": "Find and shrink the slow samples."},
    ),
    "noisy": FindingKind(
        "info",
        "Close other programs and measure again for a sharper answer.",
        tags=(Tag.QUALIFIES_ADVICE,),
    ),
    "budget-spent": FindingKind("info", "Raise budget for a surer answer."),
    "interrupted": FindingKind(
        "info", "Run again to the end for a confirmed answer.", tags=(Tag.UNFINISHED,)
    ),
    "persistent-would-help": FindingKind(
        "info",
        'Pass allow=("persistent_workers",) if nothing changes the dataset between epochs.',
        by_cause={
            "stock-loader": "Set persistent_workers=True if nothing changes the dataset between "
            "epochs.",
        },
        tags=(Tag.HINT, Tag.QUALIFIES_ADVICE),
    ),
    "workers-might-help": FindingKind(
        "info",
        "Try it, or let loadtune tune or loadtune run --tune measure it.",
        tags=(Tag.QUALIFIES_ADVICE,),
    ),
    "threads-would-help": FindingKind(
        "info", 'Pass allow=("threads",) if the dataset is thread-safe.', tags=(Tag.HINT,)
    ),
    "cache-would-help": FindingKind(
        "info",
        'Pass allow=("sample_cache",) if the dataset and its files do not change during the job.',
        by_cause={
            "stock-loader": "Run with --tune --allow sample_cache if the dataset and its files do "
            "not change during the job.",
        },
        tags=(Tag.HINT, Tag.QUALIFIES_ADVICE),
    ),
    "cache-needs-epochs": FindingKind(
        "info",
        'For a job that long, pass allow=("sample_cache",) if the dataset and its files do not '
        "change during it.",
        by_cause={
            "stock-loader": "For a job that long, add --allow sample_cache if the dataset and its "
            "files do not change during it.",
        },
    ),
    "cache-would-not-help": FindingKind(
        "info", 'Nothing to do: leave "sample_cache" out of allow.'
    ),
    "tune-would-help": FindingKind(
        "info",
        "Add --tune, or import DataLoader from loadtune.",
        tags=(Tag.QUALIFIES_ADVICE,),
    ),
    "layout-would-help": FindingKind(
        "info",
        'Pass allow=("channels_last",) if nothing depends on the strides of the model\'s weights '
        "or outputs.",
        tags=(Tag.HINT,),
    ),
    "pinning-would-help": FindingKind(
        "info",
        'Pass device="cuda"; or pin_memory=True, if the loop never writes to a batch after a '
        "non-blocking copy of it.",
    ),
    "not-cached": FindingKind(
        "info",
        "Fix that to use the cache. The job runs without it.",
        by_cause={
            "draws": "Move that random call into a transform, whose output __getitem__ returns "
            "as it is.",
            "output": "Make that work the last step of the transform, and return the output as it "
            "is.",
            "batch-draws": "Move the random steps to collate_fn, or to a transform in a Dataset "
            "of your own that reads one sample at a time.",
            "neighbours": "Pad, or take statistics of the batch, in collate_fn.",
            "no-list": "Return a list of samples from __getitems__, and join them in collate_fn.",
            "unsteady": "Take random numbers from torch, NumPy or random, in a transform, and "
            "keep no count of reads.",
            "history": "Make a sample depend on its index alone.",
            "fallback": "Fix or remove the samples that cannot be read.",
            "copy": "Return tensors on the CPU, arrays, images or other values that can be "
            "pickled.",
            "budget": "Raise budget; or give the loader a Config with sample_cache, which has "
            "more time.",
            "no-index": "To use it, read the samples by index.",
            "no-gain": "Nothing to do.",
            "job-length": "Pass epochs or steps.",
            "not-tried": "Run loadtune check on the dataset to see why.",
            "trial-failed": "See that trial's error.",
            "no-room": "Raise max_cache or the memory limit.",
            "ruled-out": "Fix that first, to use the cache.",
        },
    ),
    "cache-partial": FindingKind(
        "info",
        "Resize before the first random transform to keep more samples, or raise max_cache or the "
        "memory limit.",
    ),
    "decode-cache": FindingKind(
        "info", "Nothing to do. max_cache bounds it, and max_cache=0 turns it off."
    ),
    "disk-cache": FindingKind(
        "info",
        "Nothing to do. loadtune cache shows what the folder holds, and max_disk bounds it.",
        by_cause={
            "full": "Raise max_disk, or free some of the disk, to keep more.",
            "failed": "Check that the folder is still there, and that its disk has room.",
            "no-workers": "Give the loader num_workers=1 or more, if its dataset allows that.",
        },
        tags=(Tag.QUALIFIES_ADVICE,),
    ),
    "disk-cache-would-help": FindingKind(
        "info",
        "Pass that cache_dir to the loader, or --cache-dir to loadtune run --tune.",
        tags=(Tag.QUALIFIES_ADVICE,),
    ),
    "cache-stopped": FindingKind(
        "info",
        "If samples are meant to change during the job, do not allow sample_cache.",
        by_cause={
            "no-room": "Raise max_cache or the memory limit.",
            "no-device-room": "Free some of that memory, or store the tensors in a narrower type.",
            "misfit": "The cache does not fit this dataset, so do not allow sample_cache.",
        },
    ),
    "layout-failed": FindingKind(
        "info",
        "Use reshape in place of view to train with channels_last.",
        by_cause=_NO_DESCRIPTORS,
    ),
    "cuda-graphs": FindingKind("info", "Clone any output that you keep past the next step."),
    "custom-loader": FindingKind(
        "info",
        "Paste the settings into your own class. A position saved under one worker count may not "
        "load under another.",
        tags=(Tag.QUALIFIES_ADVICE,),
    ),
    "compile-skipped": FindingKind(
        "info",
        "Pass try_compile=True to time it anyway.",
        brief="torch.compile was not timed, since it cannot pay here.",
    ),
    "compile-failed": FindingKind(
        "info",
        "Train without torch.compile, or fix that error. On the CPU it needs a C++ compiler.",
        by_cause=_NO_DESCRIPTORS,
    ),
    "compile-differs": FindingKind("info", "Train without torch.compile."),
    "compile-nothing": FindingKind(
        "info", "Call the model or its parts as model(x), not model.forward(x)."
    ),
    "compile-graph-breaks": FindingKind(
        "info",
        'Run with TORCH_LOGS="graph_breaks" to see where.',
        brief="The model compiles in pieces.",
    ),
    "compile-recompiles": FindingKind("info", "Pad batches to a few fixed shapes."),
    "compile-short-batch": FindingKind("info", "Set drop_last=True to compile once."),
    "already-compiled": FindingKind(
        "info", "Nothing to do.", brief="Your model was timed as you compiled it."
    ),
    "model-on-cpu": FindingKind(
        "info", 'Move it with model.to("cuda") before tuning and training.'
    ),
    "gpu-shared": FindingKind(
        "info", "Timings include their load. See nvidia-smi for the processes."
    ),
    "gpu-leftovers": FindingKind(
        "info",
        "Delete earlier models and call torch.cuda.empty_cache(), or restart the notebook's "
        "kernel.",
    ),
    "gradient-sync": FindingKind(
        "info",
        "The real step is longer by that exchange, so the gain may be smaller.",
        brief="The step was timed without exchanging gradients.",
    ),
    "cache-reused": FindingKind(
        "info",
        "Delete the file to measure again.",
        brief="This result was reused. Delete its file to measure again.",
    ),
    "cache-unusable": FindingKind(
        "info", "Give cache a new path in a folder that you can write to.", by_cause=_NO_DESCRIPTORS
    ),
    "gpu-memory": FindingKind(
        "info", "Free some of it, or lower the batch size. The trials that fitted decided."
    ),
    "worker-cap": FindingKind("info", "Raise max_workers, or give the job more cores."),
    "fell-back": FindingKind(
        "info",
        "No batch was lost. If it repeats, pin settings with config.",
        by_cause={
            **_NO_DESCRIPTORS,
            "hang": _LOST_READER["hang"],
        },
    ),
    "not-screened": FindingKind(
        "info",
        "Run loadtune check on the dataset before you add workers.",
        by_cause={
            **_NO_DESCRIPTORS,
            "own-fault": "This is a fault in loadtune, not in your code. Please report it.",
            "refused": "The dataset cannot be checked until then.",
            "datapipe": "If it gives each sample to exactly one worker, pass "
            'ignore=("not-screened",).',
        },
        tags=(Tag.QUALIFIES_ADVICE,),
    ),
}
