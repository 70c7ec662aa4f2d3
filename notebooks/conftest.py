def pytest_collectstart(collector):
    """nbval does not compare stderr, where the progress bars go."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("stderr",)
