"""Detection metrics, confidence intervals, thresholds and error analysis."""
