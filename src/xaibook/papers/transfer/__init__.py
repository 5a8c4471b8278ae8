"""The CNN-versus-transformer benchmark: seven families at one size, a ViT's blocks, and a gallery."""
