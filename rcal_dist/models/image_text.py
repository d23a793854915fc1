"""An image-text model from `transformers`, such as SigLIP or CLIP. No code from its hub or folder is run."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcal_dist.errors import UserError
from rcal_dist.models.transformers_backbone import normalisation, own_size, quiet_transformers

PHRASES_AT_ONCE = 32


class ImageText(nn.Module):
    """Images and phrases in, unit-length features of one space out. Called, it is an image encoder."""

    mean: Tensor
    std: Tensor
    is_derandomised = False

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.bf16, library = name, False, quiet_transformers()
        try:
            self.model: Any = library.AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
            )
            if not hasattr(self.model, "get_text_features"):
                raise UserError(f"text.model: {name} is not an image-text model, such as SigLIP or CLIP.")
            self.tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.image_size, levels = own_size(name) or 0, normalisation(name)
        except UserError:
            raise
        except Exception as error:  # The library and its HTTP client each have their own types.
            raise UserError(
                f"Cannot load the image-text model {name}. Offline, set text.model to a folder that holds "
                f"it, or go on without the class names: text.enabled=false. The cause: {error}"
            ) from None
        self.scale = float(self.model.logit_scale.detach().exp())
        self.register_buffer("mean", torch.tensor(levels["mean"]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(levels["std"]).view(3, 1, 1))
        for module in self.modules():
            if isinstance(module, nn.MultiheadAttention) and module.batch_first:
                module.register_forward_pre_hook(_store_sequence_first)
        self.dim: int = self.eval().embed_phrases([""]).shape[1]

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, S, S] in [0, 1] → [B, dim] float32."""
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            features = self.model.get_image_features(pixel_values=(images - self.mean) / self.std)
        return F.normalize(features.pooler_output.float(), dim=1)

    @torch.no_grad()
    def embed_phrases(self, texts: Sequence[str]) -> Tensor:
        """[len(texts), dim] float32. SigLIP was trained on lower case, padded to its whole length."""
        length, features = self.model.config.text_config.max_position_embeddings, []
        for start in range(0, len(texts), PHRASES_AT_ONCE):
            some = [text.lower() for text in texts[start : start + PHRASES_AT_ONCE]]
            tokens = self.tokenizer(
                some, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            )
            with torch.autocast(self.mean.device.type, torch.bfloat16, enabled=self.bf16):
                features.append(self.model.get_text_features(tokens.input_ids.to(self.mean.device)))
        return F.normalize(torch.cat([each.pooler_output for each in features]).float(), dim=1)


def _store_sequence_first(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The same values. Otherwise torch copies the pooling's weights for each patch, at twice the time."""
    return tuple(each.transpose(0, 1).contiguous().transpose(0, 1) for each in inputs)
