"""Run files, statistics, verdicts and readers of other tools' results. Never imports torch."""
