"""FaCT: B-cos networks, sparse autoencoders (SAEs) of their features, and the C² score."""
