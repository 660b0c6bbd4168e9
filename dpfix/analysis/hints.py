"""What a name suggests. Ask only about a value, or a purpose, that the code does not show."""

import re
from collections.abc import Callable
from functools import cache


def _hint(pattern: str) -> Callable[[str], bool]:
    return cache(lambda name: re.search(pattern, name, re.IGNORECASE) is not None)


looks_like_device = _hint(r"^_*(?:\w+_)?(?:device|dev|gpu|gpu_?id|cuda_device)(?:_?(?:id|\d))?$")
looks_like_one_of_several = _hint(r"\d|[a-z]_dev")
"""`device1` or `decoder_device`, unlike a plain `device`."""
looks_like_dtype = _hint(r"type")
looks_like_settings = _hint(
    r"^_*(?:\w+_)?(?:args?|opts?|options|cfg|conf|configs?|params|h?parameters|hparams|hps?"
    r"|settings|flags)$"
)
looks_like_number = _hint(
    r"^(?:[nkhwdijbc]|(?:n|num|nb|max|min|is|use)_\w+|(?:\w+_)?(?:size|len|length|count|dim"
    r"|step|epoch|iter|scale|ratio|rate|factor|temp|temperature|tau|alpha|beta|gamma|lam|lambda|eps"
    r"|epsilon|thresh|threshold|margin|height|width|stride|offset|prob|shape|sigma|bsz))$"
)
looks_like_shape = _hint(r"(?:^|_)(?:size|shape|resolution)$")
looks_like_count = _hint(
    r"^_*(?:(?:n|num|nb|is|use|has)_\w+|n[a-z]?[fc]|d_\w+|\w*(?:size|dim|channels?|chs|planes"
    r"|_features|nheads?|depth|width|height|stride|padding|dilation|groups|len|length|eps|dropout"
    r"|drop|rate|prob))$"
)
"""Hardly ever a tensor, unlike some of the names that look like a number."""
looks_like_scalar = _hint(
    r"^(?-i:t|t0|t1|dt|time|time_?step|step|sigma|alpha|lam|tau|temperature)$"
)
looks_like_batch_size = _hint(r"^_*(?:\w+_)?(?:batch_?size|bsz|bs|n_?batch)$")
looks_like_batch_dim = _hint(r"^(?:b|batch|batch_?size|bsz|bs)$")
looks_like_lengths = _hint(r"len(?:gth)?s|_len(?:gth)?$|^lens?$|^length$")
looks_like_mask = _hint(r"mask")
looks_like_adjacency = _hint(r"^(?:\w+_)?(?:adj(?:acency)?|laplacian|incidence)(?:_\w+)?$")
looks_like_cuda_switch = _hint(r"cuda|gpu|^device$")
looks_like_cpu_switch = _hint(r"(?:^|_)(?:cpu|host)$")
looks_like_training = _hint(r"train")
looks_like_saving = _hint(r"save")
looks_like_remote = _hint(r"rpc|rref|remote")
looks_like_rank = _hint(r"^_*(?:(?:local|global|world|ddp|dist|ddp_local)_)?rank$")
looks_like_per_rank = _hint(
    r"rank|master|primary|chief|leader|(?:^|_)(?:main|root|zero|gpu|pid|proc|process)(?:_|$)"
    r"|should_(?:save|log)"
)
looks_like_sampler = _hint(r"sampl")
looks_like_model = _hint(r"model|net|module")
looks_like_wrapper_class = _hint(r"parallel|^D?DP$")
looks_like_weight = _hint(r"^(?-i:weight|bias|running_|in_proj_)")
looks_like_layer = _hint(
    r"^(?:layer|conv|bn|block|stage|fc|norm|\w*pool|features|classifier|relu|stem|head"
    r"|encoder|decoder)_?\d*$"
)
looks_like_batch_source = _hint(r"batch|loader|(?:^|_)dl$")
