"""ASCENT-ViT: concept attention on patch tokens fused with a convolutional pyramid."""
