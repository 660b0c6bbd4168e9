"""The libraries that dpfix knows by name."""

import re
from functools import cache

HOST_LIBRARIES = frozenset(
    ["numpy", "scipy", "sklearn", "cv2", "pandas", "matplotlib", "PIL", "skimage", "librosa"]
)
"""These work on the CPU."""
TENSOR_LIBRARIES = frozenset(
    [
        *("torchvision", "torchaudio", "einops", "kornia", "timm"),
        *("torch_geometric", "torch_scatter", "opt_einsum", "mmcv"),
    ]
)

# What these names mean when they come from a star import that cannot be read.
CONVENTIONAL_NAMES = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "np": "numpy",
    "Variable": "torch.autograd.Variable",
}
_CANONICAL = [
    (re.compile(r"^torch\.nn\.modules\.(?:[a-z_]+\.)?"), "torch.nn."),
    (
        re.compile(r"^torch\.nn\.(?:parallel\.)?(?:data_parallel\.|distributed\.)?(?=D)"),
        "torch.nn.",
    ),
    (re.compile(r"^torch\.nn\.parameter\."), "torch.nn."),
    (re.compile(r"^torch\.autograd\.variable\."), "torch.autograd."),
    (re.compile(r"^torch\.functional\.F\."), "torch.nn.functional."),
]


@cache
def canonical(name: str) -> str:
    """Return the one spelling that dpfix uses for something torch exports in several places."""
    for pattern, replacement in _CANONICAL:
        name = pattern.sub(replacement, name)
    return name
