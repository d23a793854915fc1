"""A real SigLIP of a few thousand weights, taught the words for the test pictures' colours."""

import re

import numpy as np
import tokenizers
import torch
import transformers

from rcal_dist.data.transforms.central import View, as_floats
from rcal_dist.method.phrases import phrases_for, prompt
from tests.support.images import COLOURS, picture

KNOWN = COLOURS | {"soup": (230, 230, 20), "mauve": (200, 40, 200)}
SIZE, LENGTH = 16, 12


def write_colour_model(folder):
    texts = [prompt(phrase.words) for phrase in phrases_for(list(KNOWN), {}, [])]
    texts = [*dict.fromkeys(texts), prompt("unknown")]
    words = ["unknown", "pad", *sorted(set(re.findall(r"\w+|\.", " ".join(texts))) - {"unknown"})]
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "unknown")
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="pad")
    tokens = tokenizer(texts, padding="max_length", max_length=LENGTH, return_tensors="pt").input_ids

    torch.manual_seed(0)
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(words), "max_position_embeddings": LENGTH, "bos_token_id": 1, "eos_token_id": 1}
    model = transformers.SiglipModel(
        transformers.SiglipConfig(
            text_config=tower | text, vision_config=tower | {"image_size": SIZE, "patch_size": 8}
        )
    )
    model.logit_scale.data.fill_(np.log(10))
    model.logit_bias.data.fill_(-5)
    classes = torch.arange(20 * len(KNOWN)) % len(KNOWN)
    views = [View(SIZE, None).of(picture([7, n], [*KNOWN.values()][k])) for n, k in enumerate(classes)]
    pixels, targets = 2 * as_floats(torch.stack(views)) - 1, torch.eye(len(texts))[classes]
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(250):
        optimizer.zero_grad()
        logits = model(tokens, pixels).logits_per_image
        torch.binary_cross_entropy_with_logits(logits, targets, pos_weight=torch.tensor(3)).mean().backward()
        optimizer.step()

    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": SIZE, "width": SIZE}).save_pretrained(folder)
    return folder
