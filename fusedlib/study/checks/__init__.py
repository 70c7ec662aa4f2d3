"""Correctness: a kernel against its oracle, and why it fails."""
