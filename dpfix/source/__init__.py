"""Reads, parses, edits and writes Python files and notebooks, and keeps every other byte."""
