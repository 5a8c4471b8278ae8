"""Maps in, one number a sample out."""
