"""Keeps what a recorded run prints and writes."""
