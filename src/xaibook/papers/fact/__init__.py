"""FaCT (Parchami-Araghi et al., 2025): concepts that add up exactly to a logit, as pixels do to a concept.

Read `bcos` (the layers), `autoencoder` (the sparse autoencoder, or SAE) and `traces` (`Fact`, which joins
them), then `measures` and `baselines`. `bcos_zoo` loads the published networks, and `bcosify` makes one from
a ResNet-18. The other modules run the chapter's studies.
"""
