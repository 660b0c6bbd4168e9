"""Describes an exception that ended the user's code."""

from __future__ import annotations

import os
import re
import traceback
from dataclasses import dataclass, replace

import torch

from dpfix.verify.child.locations import shortened
from dpfix.verify.virtual.placement import is_user_file
from dpfix.verify.wording import some

_FRAME = re.compile(r'^  File "(?P<file>.+)", line (?P<line>\d+).*\n(?:    .*\n)*', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__)
_PLUMBING = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.join(_TORCH, "nn", "modules", "module.py"),
    os.path.join(_TORCH, "nn", "parallel", "parallel_apply.py"),
    os.path.join(_TORCH, "overrides.py"),
    os.path.join(_TORCH, "_utils.py"),
)

_RULE_BY_ERROR = {
    r"Caught StopIteration in replica": "DPF104",
    r"can't convert cuda:\d+ device type tensor to numpy": "DPF105",
    r"module must have its parameters and buffers on device": "DPF402",
    r"'DataParallel' object has no attribute": "DPF403",
    r"""(Missing|Unexpected) key\(s\) in state_dict: "module\.""": "DPF404",
    r"batch_sizes should always be on CPU": "DPF501",
    r"'lengths' argument should be a 1D CPU": "DPF504",
    r"Gather function not implemented for CPU tensors": "DPF505",
    r"in gather_map\n(    .*\n)*TypeError": "DPF505",
}
_CAUSES_AMONG_RANKS = {
    r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'|variable (RANK|WORLD_SIZE) expected": (
        "the script needs torchrun, so start it with dpfix run --torchrun, "
        "or check it with dpfix verify --to ddp"
    ),
    r"Connection (closed|reset) by peer": "this rank waits for one that has ended",
}
_HINTS = {
    "attempted relative import with no known parent package": "run it as a module, with -m",
    "EOF when reading a line": "the script asks for input, so type or pipe in its answers",
}
_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+: ([\d ]+)")


@dataclass(frozen=True)
class Failure:
    traceback: str
    """Without the frames of dpfix and of torch's call plumbing."""
    message: str
    """One line. For a failure in a replica, it is the replica's own error."""
    location: str
    """The innermost line of the user's code, as `file:line`."""

    @property
    def is_about_gpus(self) -> bool:
        return "same device" in self.message or "dpfix explain DPF" in self.traceback


def describe_failure(error: BaseException) -> Failure:
    # A replica's traceback exists only as text in the message, so all of this works on text.
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    frames = list(_FRAME.finditer(text))
    message = text[frames[-1].end() if frames else 0 :].partition("\n")[0]
    places = [f"{frame['file']}:{frame['line']}" for frame in frames if is_user_file(frame["file"])]
    text = _FRAME.sub(lambda frame: "" if frame["file"].startswith(_PLUMBING) else frame[0], text)
    text = text.rstrip() + "\n"
    message += next((f"; {hint}" for sign, hint in _HINTS.items() if sign in message), "")
    code = next((code for sign, code in _RULE_BY_ERROR.items() if re.search(sign, text)), None)
    if code:
        text += f"  likely cause: dpfix explain {code}\n"
    for sign, cause in _CAUSES_AMONG_RANKS.items():
        if re.search(sign, message):
            text += f"  likely cause: {cause}\n"
    if unused := _unused_parameters(error):
        message = (
            f"{type(error).__name__}: DistributedDataParallel waits for the gradients of "
            f"{some(unused)}, which the loss does not use"
        )
        text += f"  cause: {message.partition(': ')[2]}\n"
    return Failure(text, message, shortened(places[-1]) if places else "")


def describe_exit(error: SystemExit) -> Failure:
    """Describe a failing exit, by the error that the script caught before it if there is one."""
    if isinstance(error.__context__, Exception):
        cause = describe_failure(error.__context__)
        return replace(cause, message=f"{cause.message} (then SystemExit: {error.code})")
    return Failure("", f"SystemExit: {error.code}", describe_failure(error).location)


def _unused_parameters(error: BaseException) -> list[str]:
    """Name the parameters that DDP's error gives only the numbers of."""
    numbers = _UNUSED.search(str(error))
    for frame, _ in traceback.walk_tb(error.__traceback__) if numbers else ():
        wrapper = frame.f_locals.get("self")
        if numbers and isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
            model, ignored = wrapper.module, wrapper.parameters_to_ignore
            names = [n for n, p in model.named_parameters() if p.requires_grad and n not in ignored]
            places = (place for place in map(int, numbers[1].split()) if place < len(names))
            return [f"{type(model).__name__}.{names[place]}" for place in places]
    return []
