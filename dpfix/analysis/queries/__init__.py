"""The questions that rules ask. Each is answered from runs, and from the index for other code."""
