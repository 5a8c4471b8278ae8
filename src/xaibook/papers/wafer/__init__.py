"""The wafer-map audit. `networks` builds its four classifiers; the rest is in the shared core."""
