"""ASCENT-ViT (Sinha et al., 2025): concept attention on patch tokens fused with a convolutional pyramid.

Read `model` (`ConceptModel` and its backbones), `heads` (the concept head, CRAM) and `fusion` (the encoder,
MSE, and the deformable fusion, DMSF), then `measures`. `batches` and `study` run the chapter's study.
"""
