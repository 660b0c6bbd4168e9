"""Run settings."""


CONFIG = {"model": {"width": 4}, "train": {"device": "cuda:0", "batch": 8}}
