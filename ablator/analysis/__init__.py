"""Statistics of a study's results: cell values, paired comparisons, verdicts, and the paper's published values."""
