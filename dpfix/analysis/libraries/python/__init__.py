"""Python's builtins and standard library, and values that cannot be read."""
