"""ConceptTransformer's backbone for MNIST (Rigotti et al., 2022), after Hassani et al.'s compact one."""

import torch
from timm.layers import Attention, DropPath, Mlp
from torch import Tensor, nn

from xaibook.models.model import Model

NAME = "digit_transformer"
WIDTH, DROPOUT = 128, 0.1


class DigitTransformer(nn.Module):
    """One convolution makes a token of every two by two pixels. There is no class token."""

    num_prefix_tokens = 0

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Conv2d(1, WIDTH, 3, 1, 1, bias=False), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.layers = nn.Sequential(nn.Dropout(DROPOUT), _Layer(0.0), _Layer(0.1), nn.LayerNorm(WIDTH))
        nn.init.kaiming_normal_(self.embed.get_parameter("0.weight"))

    def forward_features(self, images: Tensor) -> Tensor:
        tokens = self.embed(images.contiguous(memory_format=torch.channels_last)).flatten(2).transpose(1, 2)
        angles = torch.arange(tokens.shape[1])[:, None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        return self.layers(tokens + torch.stack([angles.sin(), angles.cos()], 2).flatten(1).to(tokens.device))


class _Layer(nn.Module):
    def __init__(self, drop_path: float) -> None:
        super().__init__()
        self.attend = nn.Sequential(
            nn.LayerNorm(WIDTH), Attention(WIDTH, 2, attn_drop=DROPOUT, proj_drop=DROPOUT)
        )
        self.norm, self.mix, self.drop = (
            nn.LayerNorm(WIDTH),
            Mlp(WIDTH, WIDTH, drop=DROPOUT),
            DropPath(drop_path),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.norm(tokens + self.drop(self.attend(tokens)))
        return tokens + self.drop(self.mix(tokens))


def digit_transformer() -> Model:
    return Model(DigitTransformer(), NAME, (0.1307,), (0.3081,))
