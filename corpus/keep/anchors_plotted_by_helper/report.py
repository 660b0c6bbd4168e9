import numpy as np


def describe(models, field):
    return [np.asarray(getattr(m, field)).mean() for m in models.values()]
