"""Embed the class names and the other phrases. It is apart from `text`, so a new phrase embeds no image."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.class_map import ClassMap
from rcal_dist.data.classes import match_names
from rcal_dist.data.dataset import content_hash
from rcal_dist.data.made_datasets import MadeDatasets
from rcal_dist.data.tables import read_table
from rcal_dist.data.transforms.central import View
from rcal_dist.errors import UserError, some_of
from rcal_dist.job.embedding import Embedder, keep
from rcal_dist.job.job import Job
from rcal_dist.job.stage import Cost, Inputs, Stage
from rcal_dist.method.phrases import Phrase, phrases_for, prompt
from rcal_dist.stages.text import USUAL_BYTES
from rcal_dist.storage.embedding_cache import EmbeddingCache
from rcal_dist.storage.layout import PHRASES_FILE
from rcal_dist.storage.ledger import fingerprint
from rcal_dist.storage.phrases_file import Phrases


def run(job: Job, folder: Path) -> None:
    def write() -> None:
        words, owners = zip(*_phrases(job), strict=True)
        features, model = _features(job, list(map(prompt, words))), job.image_text
        Phrases(list(words), np.array(owners), features, model.scale, model.name).save(folder / PHRASES_FILE)

    job.world.on_main(write)
    job.free_image_text()


def _features(job: Job, prompts: list[str]) -> NDArray[np.float32]:
    model = job.image_text
    if not job.config.data.cache_embeddings:
        return model.embed_phrases(prompts).cpu().numpy()
    about = Embedder("phrases", model, View(0, None), np.float32).describe()  # They have no image size.
    cache, features = EmbeddingCache(fingerprint(about)), np.zeros((len(prompts), model.dim), np.float32)
    hashes = np.array([content_hash(text.encode()) for text in prompts], np.uint64)
    if len(missing := cache.fill(features, hashes)):
        features[missing] = model.embed_phrases([prompts[row] for row in missing]).cpu().numpy()
        keep(cache, features[missing], hashes[missing], about)
    return features


def _phrases(job: Job) -> list[Phrase]:
    settings, classes = job.config.text, job.train.classes
    class_map = MadeDatasets.of(job.config.out).class_map(classes)
    descriptions = (
        _read_descriptions(settings.descriptions, classes, class_map) if settings.descriptions else {}
    )
    return phrases_for(classes, descriptions, settings.exclude)


def _read_descriptions(path: Path, classes: list[str], class_map: ClassMap) -> dict[str, list[str]]:
    if not path.is_file():
        raise UserError(f"text.descriptions: {path} is not a file.")
    table = read_table(path, ["label", "description"])
    labels, texts = (table.cells(table.place(heading)) for heading in ("label", "description"))
    names = map(class_map.name_of, labels)
    rows = [(name, text) for name, text in zip(names, texts, strict=True) if text and name is not None]
    numbers, descriptions = match_names((name for name, _ in rows), classes), defaultdict(list)
    if unknown := sorted({label for label, _ in rows} - numbers.keys()):
        raise UserError(
            f"text.descriptions: the training set has no class {some_of(unknown)}. Correct {path}, or list "
            "new classes in data.classes."
        )
    for label, text in rows:
        descriptions[classes[numbers[label]]].append(text)
    return descriptions


def _inputs(job: Job) -> Inputs:
    return job.config.select("text.model") | {"phrases": fingerprint(_phrases(job))}


STAGE = Stage(
    name="phrases",
    version=1,
    wanted=lambda config: config.reads_names,
    reads=lambda config: [],
    inputs=_inputs,
    writes=(PHRASES_FILE,),
    check=lambda job: job.image_text,
    cost=lambda config, sizes: Cost(memory=USUAL_BYTES, disk=0),
    run=run,
)
