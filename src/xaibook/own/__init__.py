"""`xaibook audit`: a reader's own model on their own images, from the files to the report."""
