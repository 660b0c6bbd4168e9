"""What a name suggests, for values whose definition cannot be read."""

import re

DEVICE = re.compile(r"(?i)^_*(?:\w+_)?(?:device|dev|gpu|gpu_?id|cuda_device)(?:_?(?:id|\d))?$")
SETTINGS = re.compile(
    r"(?i)^_*(?:\w+_)?(?:args?|opts?|options|cfg|conf|configs?|params|h?parameters|hparams|hps?"
    r"|settings|flags)$"
)
NUMBER = re.compile(
    r"(?i)^(?:[nkhwdijbc]|(?:n|num|nb|max|min|is|use)_\w+|(?:\w+_)?(?:size|len|length|count|dim"
    r"|step|epoch|iter|scale|ratio|rate|factor|temp|temperature|tau|alpha|beta|gamma|lam|lambda|eps"
    r"|epsilon|thresh|threshold|margin|height|width|stride|offset|prob|shape|sigma|bsz))$"
)
SCALAR = re.compile(r"^(?:t|t0|t1|dt|time|time_?step|step|sigma|alpha|lam|tau|temperature)$")
BATCH_SIZE = re.compile(r"(?i)^_*(?:\w+_)?(?:batch_?size|bsz|bs|n_?batch)$")
BATCH_DIM = re.compile(r"(?i)^(?:b|batch|batch_?size|bsz|bs)$")
LENGTHS = re.compile(r"(?i)len(?:gth)?s|_len(?:gth)?$|^lens?$|^length$")
CUDA_SWITCH = re.compile(r"(?i)cuda|gpu|\bdevice\b")
CPU_SWITCH = re.compile(r"(?i)(?:\b|_)(?:cpu|host)\b(?!\()")
ADJACENCY = re.compile(r"(?i)^(?:\w+_)?(?:adj(?:acency)?|laplacian|incidence)(?:_\w+)?$")
LAYER = re.compile(
    r"(?i)^(?:layer|conv|bn|block|stage|fc|norm|\w*pool|features|classifier|relu|stem|head"
    r"|encoder|decoder)_?\d*$"
)
COUNT = re.compile(
    r"(?i)^_*(?:(?:n|num|nb|is|use|has)_\w+|n[a-z]?[fc]|d_\w+|\w*(?:size|dim|channels?|chs|planes|_features"
    r"|nheads?|depth|width|height|stride|padding|dilation|groups|len|length|eps|dropout|drop|rate|prob))$"
)
"""Never a tensor, unlike some of the names in `NUMBER`."""
