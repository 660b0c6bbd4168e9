"""Runs a script as several ranks, and watches how they work together."""
