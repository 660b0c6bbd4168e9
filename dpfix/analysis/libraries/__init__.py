"""What calls to Python's, NumPy's and torch's functions mean, and how their values behave.

Every file here is loaded, so a new model needs only its `@models(...)` function.
"""
