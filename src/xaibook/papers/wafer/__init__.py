"""The wafer-map audit: its four networks."""
