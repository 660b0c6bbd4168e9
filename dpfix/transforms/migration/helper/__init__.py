"""The source of `multi_gpu.py`. dpfix only reads it, and a project gets the parts that it uses.

It runs in the user's Python, which may be 3.8.
"""
