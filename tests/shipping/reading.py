"""Does what `load` does, as far as that needs no GPU."""

from torch.export.passes import move_to_device_pass

from trtparity._host.engines import programs
from trtparity.shipping import archive


def read_note(path):
    with archive.reading(path) as saved:
        return saved.note


def read_module(path, gpu=0):
    """Its engines are Torch-TensorRT's modules, not yet loaded. The nodes around them are on the CPU."""
    with archive.reading(path) as saved:
        return programs.as_module(move_to_device_pass(saved.program(), "cpu"), saved.note, saved.engine, gpu)


def engines_in(module):
    return {name: each for name, each in module.named_children() if "_run_on_acc" in name}
