"""DINOv2-S from Hugging Face as a frozen backbone, at any multiple of 14 px. Needs transformers.

edgetta finetune export/dinov2_small.py:backbone --data train/ --input-size 84 -o dino.safetensors
edgetta export export/dinov2_small.py:backbone --checkpoint dino.safetensors
"""

import torch
from torch import Tensor, nn
from transformers import Dinov2Model

PATCH = 14


class Dinov2Classifier(nn.Module):
    """A linear head on the class token and the mean of the patch tokens."""

    edgetta_headless = True  # export refuses it until a checkpoint fills the head

    def __init__(self, dinov2: Dinov2Model) -> None:
        super().__init__()
        self.dinov2 = dinov2
        self.head = nn.Linear(2 * dinov2.config.hidden_size, 2)
        self.positions: dict[tuple[int, int], Tensor] = {}
        self.register_load_state_dict_post_hook(lambda module, _: module.positions.clear())
        self.edgetta_preprocessing = {
            "input_size": (3, 224, 224),
            "mean": (0.485, 0.456, 0.406),
            "std": (0.229, 0.224, 0.225),
            "crop_pct": 0.875,
            "interpolation": "bicubic",
        }

    def forward(self, images: Tensor) -> Tensor:
        embeddings = self.dinov2.embeddings
        patches = embeddings.patch_embeddings.projection(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([embeddings.cls_token.expand(images.shape[0], -1, -1), patches], dim=1)
        height, width = size = int(images.shape[2]), int(images.shape[3])
        if height % PATCH or width % PATCH:
            raise ValueError(f"DINOv2 needs sides that are multiples of {PATCH} px")
        # Export runs the model before it traces it, so the graph gets a constant, not a Resize.
        if size not in self.positions:
            self.positions[size] = embeddings.interpolate_pos_encoding(tokens, *size).detach()
        tokens = self.dinov2.encoder(
            tokens + self.positions[size].to(tokens.device)
        ).last_hidden_state
        tokens = self.dinov2.layernorm(tokens)
        return self.head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1))


def backbone() -> nn.Module:
    return Dinov2Classifier(
        Dinov2Model.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    )
