"""Files on disk, read as `Sample`s: one module a data set."""
