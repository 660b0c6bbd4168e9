"""Plot helpers."""
import numpy as np


def extent(model):
    return float(np.ptp(np.asarray(model.knots)))
