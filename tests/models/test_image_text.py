"""The image-text model beside `transformers`' own way to call it."""

import io
import json

import pytest
import torch
import transformers
from PIL import Image

from rcal_dist.config.schema import Text
from rcal_dist.data.transforms.central import View, as_floats
from rcal_dist.errors import UserError
from rcal_dist.models.image_text import ImageText
from tests.models.test_foundation import TINY, published
from tests.support.images import COLOURS, picture, write_file


def test_the_default_model_gives_the_published_features():
    name, data = Text().model, picture(0, COLOURS["red"], size=(300, 180))
    model, processor = ImageText(name), transformers.AutoProcessor.from_pretrained(name)
    inputs = processor(
        text=["a red picture"],
        images=Image.open(io.BytesIO(data)),
        padding="max_length",
        max_length=64,
        return_tensors="pt",
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**inputs)
    image = model(as_floats(View(model.image_size, None).of(data)[None]))
    assert torch.cosine_similarity(image, expected.image_embeds) > 0.9995
    torch.testing.assert_close(model.embed_phrases(["A Red Picture"]), expected.text_embeds)


def test_clip_works_too(text_model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model.partition("=")[2])
    text = TINY | {"vocab_size": len(tokenizer), "max_position_embeddings": 8}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=TINY)).eval()
    for part in clip, tokenizer:
        part.save_pretrained(tmp_path)
    processor = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"shortest_edge": 32}}
    write_file(tmp_path / "preprocessor_config.json", json.dumps(processor))
    model, pixels = ImageText(str(tmp_path)), torch.rand(2, 3, 32, 32)
    tokens = tokenizer(["red", "soup"], padding="max_length", max_length=8, return_tensors="pt").input_ids
    logits = model.scale * model(pixels) @ model.embed_phrases(["red", "soup"]).T
    torch.testing.assert_close(logits, clip(tokens, (pixels - 0.5) / 0.25).logits_per_image)


def test_a_model_without_a_text_tower_is_refused(tmp_path):
    published(tmp_path, "dinov2")
    with pytest.raises(UserError, match="not an image-text model"):
        ImageText(str(tmp_path))
