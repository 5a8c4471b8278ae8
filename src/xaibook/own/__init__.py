"""`xaibook audit`: a user's own model on their own images, from the files to the report."""
