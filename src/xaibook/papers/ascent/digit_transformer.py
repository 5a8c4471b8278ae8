"""ConceptTransformer's backbone for MNIST (Rigotti et al., 2022), after Hassani et al.'s compact one."""

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.functional import gelu, max_pool2d

WIDTH = 128
HEADS = 2
DROPOUT = 0.1


class DigitTransformer(nn.Module):
    """One convolution makes a token of every two by two pixels. There is no class token."""

    num_prefix_tokens = 0

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, WIDTH, 3, 1, 1, bias=False)
        self.layers = nn.Sequential(QuickDropout(), _Layer(0.0), _Layer(0.1), nn.LayerNorm(WIDTH))
        nn.init.kaiming_normal_(self.embed.weight)

    def forward_features(self, images: Tensor) -> Tensor:
        features = self.embed(images).contiguous(memory_format=torch.channels_last)
        tokens = max_pool2d(features, 3, 2, 1).relu().flatten(2).mT
        angles = torch.arange(tokens.shape[1])[:, None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        return self.layers(tokens + torch.stack([angles.sin(), angles.cos()], 2).flatten(1).to(tokens.device))


class QuickDropout(nn.Module):
    """Dropout that gets four choices from each random number. On a CPU, torch's is a quarter of a step."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        bits = values.new_empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        kept = bits.view(torch.int16)[: values.numel()].view(values.shape) >= round(2**16 * (DROPOUT - 0.5))
        return values * kept.view(torch.uint8).to(values.dtype).div_(1 - DROPOUT)


class _Layer(nn.Module):
    def __init__(self, drop_path: float) -> None:
        super().__init__()
        self.before = nn.LayerNorm(WIDTH)
        self.between = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.project, self.hidden, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.drop = QuickDropout()
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(self.before(tokens)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attention = self.drop(((query / key.shape[-1] ** 0.5) @ key.mT).softmax(-1))
        attended = self.project((attention @ value).transpose(1, 2).flatten(2))
        tokens = self.between(tokens + self.drop_path(self.drop(attended)))
        return tokens + self.drop_path(self.drop(self.output(self.drop(gelu(self.hidden(tokens))))))
