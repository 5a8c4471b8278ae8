"""The CNN-versus-transformer benchmark. `families` builds seven architectures at one size."""
