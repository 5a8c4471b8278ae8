"""Files on disk, read as `Sample`s. Related data sets share a module, and `catalog` names them all."""
