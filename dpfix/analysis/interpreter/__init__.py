"""What Python's own constructs mean for abstract values. It knows no library.

Libraries join in at two points: they give their values behaviours (`behaviours.py`), and they
subclass `Run` to say what happens where code is shared, unknown or repeated.
"""
