"""The CNN-versus-transformer benchmark: seven families of network at one size."""
