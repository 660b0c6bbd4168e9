"""The value graph: where each expression gets its value, where that goes, and under which tests.

Its nodes are `Site`s. Edges are found on demand, so they also cover code that no run enters.
"""
