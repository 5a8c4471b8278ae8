"""Resized images kept in memory, so that training decodes each file once."""

from dataclasses import replace

import torch

from xaibook.datasets.sample import Dataset, Sample

MAX_BYTES = 8 * 2**30  # for one data set: 57,000 colour images of 224 pixels


def keeping_resized(data: Dataset) -> Dataset:
    """Return `data` with a memory of the 8-bit images that it has read. Every sample stays bit for bit."""
    if data.generated or data.ids_are_hashes:  # these decode no file
        return data
    kept: dict[str, Sample] = {}

    def read(name: str) -> Sample:
        if name in kept:
            return replace(kept[name], image=kept[name].image.float() / 255)
        sample = data.read(name)
        if (len(kept) + 1) * sample.image.numel() <= MAX_BYTES and sample.image.dtype == torch.float32:
            levels = (sample.image * 255).round().byte()
            if torch.equal(levels.float() / 255, sample.image):
                kept[name] = replace(sample, image=levels)
        return sample

    return replace(data, read=read)
