"""Every finding's code, with what to do about it; and the hazards that findings stand for."""

from dataclasses import dataclass, field, replace
from typing import Literal

from loadtune.records.config import Config, batches_in_flight, is_stock, label
from loadtune.records.errors import describe_error, lacks_descriptors

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that loadtune saw. "error" means that the user's own settings are at fault."""

    code: str
    message: str
    advice: str
    severity: Severity = "info"
    numbers: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"[{self.code}] {self.message} {self.advice}"


# What limits the job. A report with timings has exactly one of these.
LIMITS = {
    "limit-step": "No loader setting can help much. Make the step faster: mixed precision, a "
    "smaller model or a faster device.",
    "limit-launch": "Launch fewer kernels: CUDA graphs, a fused optimizer or a larger batch.",
    "limit-cpu": "Make samples cheaper: do the work that is the same every epoch once, and store "
    "the result.",
    "limit-storage": "Copy the data to a local disk, or pack small files into larger ones.",
    "limit-startup": "Start workers less often: keep them between epochs, or make each epoch "
    "longer.",
    "limit-transfer": "Send less between processes: use narrower types, and return few tensors per "
    "sample.",
    "limit-cores": "Ask for more cores (docker --cpus, sbatch --cpus-per-task, taskset).",
}

# In place of a limit's usual advice, where more is known.
SPECIAL_ADVICE = {
    "cheaper-images": "Make samples cheaper: resize or decode the images once and store the "
    "result, or move transforms to the GPU.",
    "smaller-images": "Send less between processes: keep images as uint8, and convert them in the "
    "step.",
    "already-cached": "What is left is the first epoch, and the random transforms. Store smaller "
    "files, or move those transforms to the GPU.",
    "allow-graphs": 'Pass allow=("cuda_graphs",) and a model, to have those tried and checked.',
    "fixed-seed": "If epochs are not meant to be alike, seed from get_worker_info().seed.",
    "reseeded": "That is in torch's loader. loadtune's seeds it for each batch, so train with "
    "result.apply(loader).",
    "own-fault": "This is a fault in loadtune, not in your code. Please report it.",
    "set-persistent": "Set persistent_workers=True if nothing changes the dataset between epochs.",
    "paid-once": "Start-up is paid only once, so it matters less to a longer job.",
}

# Notes that ask nothing of most users. The text report gives them only this line.
BRIEFLY = {
    "compile-skipped": "torch.compile was not timed, since it cannot pay here.",
    "already-compiled": "Your model was timed as you compiled it.",
    "assumed-batch-size": "A batch size was assumed. Pass batch_size.",
    "delivery-only": "Only delivery was timed. Pass model and step.",
    "job-length": "The job's length was assumed. Pass epochs or steps.",
    "cache-reused": "This result was reused. Delete its file to measure again.",
    "dataset-caches": "The dataset keeps what it reads; that is scored.",
    "lazy-handle": "Read no sample before the workers start.",
    "keeps-state": "Reading keeps state, so it stays in workers.",
    "gradient-sync": "The step was timed without exchanging gradients.",
    "compile-graph-breaks": "The model compiles in pieces.",
}

# These narrow the search.
HAZARDS = {
    "shared-file": "Open the file in __getitem__, or on first use in each worker; or read it with "
    "os.pread or a memory map.",
    "shared-connection": "Connect on first use in each worker, not in __init__.",
    "dataset-mutates": "Copy before you change: x = self.data[i].clone(), or x = x - mean.",
    "order-dependent": "Make __getitem__ depend on its index alone, or use an IterableDataset "
    "that shards by worker.",
    "private-generator": "Draw from the global generators (torch.rand, random, np.random), or "
    "reseed the generator in worker_init_fn from get_worker_info().seed.",
    "shared-state": "Pass such values in the batch, or do that work in the loop. If workers may "
    'miss it, pass ignore=("shared-state",).',
    "writes-files": "Prepare such files before training, or write under a unique name from "
    'tempfile. If several readers may do this at once, pass ignore=("writes-files",).',
    "same-seed": "Seed from get_worker_info().seed, which differs for each worker and epoch.",
    "needs-workers": "To run without workers too, handle get_worker_info() being None and do the "
    "set-up on first use.",
    "samples-differ": "Pass what the dataset needs to its constructor. A spawned worker does not "
    "see globals set under the __main__ guard.",
    "workers-fail": "Fix that error to use workers.",
    "unpicklable-dataset": "Define it with def or class at the top level of an importable .py "
    "file, and open handles on first use.",
    "unpicklable-batch": "Return tensors, arrays, numbers, strings or top-level classes.",
    "long-temp-folder": "Set TMPDIR to a folder with a shorter path, such as /tmp.",
    "batch-changes": "Give the batch class pickling and a pin_memory method that keep it whole.",
    "no-main-guard": 'Put the script\'s work under: if __name__ == "__main__":',
    "daemon-process": "Start the job with concurrent.futures.ProcessPoolExecutor or a "
    "non-daemon Process to use workers.",
    "device-data": "Keep the dataset and collate_fn on the CPU, and move batches in the loop.",
    "duplicate-samples": "In __iter__, use get_worker_info() to give each worker its own share.",
    "few-shards": "Split the data into more shards to use more workers.",
    "samples-change": "Shard so that every sample goes to exactly one worker, whatever the count.",
    "order-changes": "If the order matters, as in a time series, keep your own num_workers.",
    "drop-last-loss": "Set drop_last=False, or make each shard a multiple of the batch size.",
    "unverified-shards": "If each sample goes to exactly one worker at any count, set "
    "num_workers yourself. A larger budget lets loadtune check a whole epoch.",
    "unrecoverable-stream": "Set num_workers yourself, or draw the random parts in the loop.",
    "too-slow": "Raise budget, or tune on a Subset. If samples are quick, the fork has left a "
    'library waiting: try multiprocessing_context="spawn".',
    "too-large-to-copy": "Tune on a smaller dataset of the same kind, or use a memory map.",
    "worker-failure": "Fix that error to use more workers. Storage may accept only a few readers.",
    "memory-limit": "Raise the memory limit (docker --memory, sbatch --mem), or keep records in "
    "NumPy or Arrow arrays, which workers share.",
    "shm-limit": "Raise shared memory (docker run --shm-size=8g, or --ipc=host).",
    "descriptor-limit": "Raise the limit (ulimit -n 65535, docker --ulimit nofile=65535), and "
    "clone tensors that you keep from a batch.",
}

NOTES = {
    "assumed-batch-size": "Pass batch_size to measure your own.",
    "delivery-only": "Pass model and step to measure the whole job.",
    "job-length": "Pass epochs or steps to score your own job.",
    "dataset-caches": "Fresh workers lose the cache each epoch; 0 workers and persistent workers "
    "keep it.",
    "keeps-state": "Nothing to do. Reading stays in workers, where you have it.",
    "lazy-handle": "Read no sample in the main process before workers start, or they will share "
    "the handle.",
    "library-threads": "Limit the library to one thread in worker_init_fn, for instance "
    "cv2.setNumThreads(0).",
    "workers-one-core": "Remove the CPU binding (KMP_AFFINITY, OMP_PROC_BIND, or "
    "os.sched_setaffinity in worker_init_fn).",
    "step-crowded": "Leave the workers some cores with torch.set_num_threads, and tune again.",
    "slow-samples": "Find and shrink the slow samples. A deeper prefetch_factor hides part of the "
    "wait and keeps the order.",
    "noisy": "Close other programs and measure again for a sharper answer.",
    "budget-spent": "Raise budget for a surer answer.",
    "interrupted": "Run again to the end for a confirmed answer.",
    "persistent-would-help": 'Pass allow=("persistent_workers",) if nothing changes the dataset '
    "between epochs.",
    "workers-might-help": "Try it, or let loadtune tune or loadtune run --tune measure it.",
    "threads-would-help": 'Pass allow=("threads",) if the dataset is thread-safe.',
    "cache-would-help": 'Pass allow=("sample_cache",) if the dataset and its files do not change '
    "during the job.",
    "layout-would-help": 'Pass allow=("channels_last",) if nothing depends on the strides of the '
    "model's weights or outputs.",
    "pinning-would-help": 'Pass device="cuda"; or pin_memory=True, if the loop never writes to a '
    "batch after a non-blocking copy of it.",
    "not-cached": "Keep the random steps in a transform whose output __getitem__ returns as it is.",
    "cache-partial": "Resize before the first random transform to keep more samples, or raise "
    "max_cache or the memory limit.",
    "decode-cache": "Nothing to do. max_cache bounds it, and max_cache=0 turns it off.",
    "cache-stopped": "If samples are meant to change during the job, do not allow sample_cache.",
    "layout-failed": "Use reshape in place of view to train with channels_last.",
    "cuda-graphs": "Clone any output that you keep past the next step.",
    "custom-loader": "Paste the settings into your own class. A position saved under one worker "
    "count may not load under another.",
    "compile-skipped": "Pass try_compile=True to time it anyway.",
    "compile-failed": "Train without torch.compile, or fix that error. On the CPU it needs a C++ "
    "compiler.",
    "compile-differs": "Train without torch.compile.",
    "compile-nothing": "Call the model or its parts as model(x), not model.forward(x).",
    "compile-graph-breaks": 'Run with TORCH_LOGS="graph_breaks" to see where.',
    "compile-recompiles": "Pad batches to a few fixed shapes.",
    "compile-short-batch": "Set drop_last=True to compile once.",
    "already-compiled": "Nothing to do.",
    "model-on-cpu": 'Move it with model.to("cuda") before tuning and training.',
    "gpu-shared": "Timings include their load. See nvidia-smi for the processes.",
    "gpu-leftovers": "Delete earlier models and call torch.cuda.empty_cache(), or restart the "
    "notebook's kernel.",
    "gradient-sync": "The real step is longer by that exchange, so the gain may be smaller.",
    "cache-reused": "Delete the file to measure again.",
    "cache-unusable": "Give cache a new path in a folder that you can write to.",
    "gpu-memory": "Free some of it, or lower the batch size. The trials that fitted decided.",
    "worker-cap": "Raise max_workers, or give the job more cores.",
    "fell-back": "No batch was lost. If it repeats, pin settings with config.",
    "not-screened": "Run loadtune check on the dataset before you add workers.",
}

_CRASH = (
    "Native code crashed in it. A library that was set up before the fork, such as CUDA, can do "
    'that: try multiprocessing_context="spawn".'
)
# What to do about a lost reader, by `Trial.cause`.
ADVICE_BY_CAUSE = {
    "SIGKILL": "The system does that when memory runs out. Raise the memory limit (docker "
    "--memory, sbatch --mem), or use fewer workers.",
    "SIGBUS": "Shared memory ran out, or a memory-mapped file shrank. " + HAZARDS["shm-limit"],
    "SIGABRT": _CRASH,
    "SIGSEGV": _CRASH,
    "SIGILL": _CRASH,
    "SIGFPE": _CRASH,
    "exit": "The dataset or one of its libraries ended the process. Its output above may say why.",
    "hang": "Look for a read with no time-out, or for threads or a lock from before the fork. Make "
    'those anew in each worker, or try multiprocessing_context="spawn".',
    "pinning": "Until that error is fixed, use pin_memory=False.",
}
_SIGNALLED = "Something outside loadtune sent that signal, such as a scheduler or a limit."

ADVICE = LIMITS | HAZARDS | NOTES


def finding(code: str, message: str, **numbers: float) -> Finding:
    return Finding(
        code=code,
        message=message,
        advice=ADVICE["descriptor-limit" if lacks_descriptors(message) else code],
        severity="warning" if code in HAZARDS else "info",
        numbers={name: float(value) for name, value in numbers.items()},
    )


def fell_back(config: Config, reason: str, cause: str | None = None) -> Finding:
    message = f"With {label(config)}, {reason.rstrip('.')}. The batch was made again."
    item = finding("fell-back", message)
    return with_advice_for(cause, item) if cause == "hang" else item


def own_fault(error: BaseException | str) -> Finding:
    text = error if isinstance(error, str) else describe_error(error)
    message = f"loadtune's own inspection raised {text.rstrip('.')}, so your settings stand."
    cause = finding("not-screened", message)
    return cause if lacks_descriptors(text) else replace(cause, advice=SPECIAL_ADVICE["own-fault"])


def with_code(item: Finding, advice: str, code: str) -> Finding:
    """Advice is one line. Any lines after it are code to paste."""
    return replace(item, advice=f"{advice}\n{code}")


def one_line(item: Finding) -> str | None:
    """A note in brief. None for one that deserves its full text."""
    changes_the_pick = item.code == "job-length" and "epochs" in item.numbers
    return None if changes_the_pick else BRIEFLY.get(item.code)


def with_advice_for(cause: str | None, item: Finding) -> Finding:
    """`item`, with advice that fits how a reader was lost."""
    if cause is None or lacks_descriptors(item.message):
        return item
    return replace(item, advice=ADVICE_BY_CAUSE.get(cause, _SIGNALLED))


@dataclass(frozen=True)
class Hazard:
    """A finding, with the settings that it rules out. `rules_out` names `Config` fields."""

    finding: Finding
    min_workers: int = 0
    max_workers: int | None = None
    rules_out: tuple[str, ...] = ()
    # False where the settings are only unproven or wasteful: the user's own then stand.
    harmful: bool = True
    max_in_flight: int | None = None
    # Set where workers are needed, but were seen to give the samples that the loop's process does.
    samples_agree: bool = False
    # Set where loadtune's own loader is safe from it.
    is_stock_only: bool = False

    def covers(self, config: Config) -> bool:
        if self.is_stock_only and not is_stock(config):
            return False
        return (
            config.num_workers < self.min_workers
            or (self.max_workers is not None and config.num_workers > self.max_workers)
            or (self.max_in_flight is not None and batches_in_flight(config) > self.max_in_flight)
            or any(getattr(config, name) for name in self.rules_out)
        )


def stay_in_process(cause: Finding) -> Hazard:
    """For a user with no workers, whose program is right as it stands."""
    return Hazard(cause, max_workers=0, rules_out=("threads",), harmful=False)


def stay_where_read(cause: Finding, baseline: Config) -> Hazard:
    """Reading stays where the user has it: in their process, or in workers of any count."""
    if not baseline.num_workers:
        return stay_in_process(cause)
    note = finding("keeps-state", cause.message)
    return Hazard(note, min_workers=1, rules_out=("threads",), harmful=False)
