"""Findings about where the model runs."""

from loadtune.probe.step.training import Training
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Gpu
from loadtune.records.units import size
from loadtune.system.accelerator import devices

# Below this, it is torch's own workspaces.
_NOTABLE_BYTES = 256 * 2**20


def device_notes(training: Training, gpu: Gpu | None) -> list[Finding]:
    notes = []
    is_on_cpu = training.model is not None and training.device.type == "cpu"
    unused_gpu = devices.installed_gpu() if is_on_cpu else None
    if unused_gpu:
        message = f"This machine has a {unused_gpu} device, but the model is on the CPU."
        notes.append(finding("model-on-cpu", message))
    if gpu is not None:
        notes += _memory_notes(gpu)
    if training.wrappers:
        message = "The step was timed without its exchange of gradients between ranks."
        notes.append(finding("gradient-sync", message))
    return notes


def _memory_notes(gpu: Gpu) -> list[Finding]:
    notes = []
    others = gpu.others_bytes or 0
    if others > _NOTABLE_BYTES:
        message = f"Other processes hold {size(others)} of the GPU's memory."
        notes.append(finding("gpu-shared", message, bytes=others))
    left = gpu.leftover_bytes or 0
    if left > _NOTABLE_BYTES:
        message = f"This process holds {size(left)} on the GPU beside this model and optimizer."
        notes.append(finding("gpu-leftovers", message, bytes=left))
    return notes
