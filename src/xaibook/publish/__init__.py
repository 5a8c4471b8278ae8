"""Notebooks, run by papermill and bound into a Jupyter Book."""

import warnings

# timm imports this, and in a kernel it complains that there are no widgets. Our progress bars are plain text.
with warnings.catch_warnings(action="ignore"):
    import tqdm.auto  # noqa: F401
