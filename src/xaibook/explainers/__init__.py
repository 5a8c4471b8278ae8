"""A model and images in, one map an image out."""
