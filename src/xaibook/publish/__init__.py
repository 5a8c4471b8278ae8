"""Notebooks, run by papermill and bound into a Jupyter Book."""
