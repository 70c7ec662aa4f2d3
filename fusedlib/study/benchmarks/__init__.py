"""Timing kernels against their peers."""
