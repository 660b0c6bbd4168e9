"""Has the kernel keep a run, and every program that it starts, from changing the user's files.

Each run gets a *scratch tree*: a folder laid out like the root folder, which takes its writes.
"""
