"""Two 224 px MoCo v2 views of each photograph, on one core.

python -m benchmarks.speed.loader DATASET
"""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import webdataset
from PIL import Image, ImageFilter
from torchvision import transforms

from benchmarks.speed.timing import race
from rcal_dist.config.schema import Data, Runtime
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.data.loading.sampler import Sampler
from rcal_dist.data.transforms.views import View, ViewMaker
from rcal_dist.distributed.world import join
from rcal_dist.models.encoder import IMAGENET_MEAN, IMAGENET_STD

BATCH = 64


def moco_transform(size: int) -> transforms.Compose:
    def blur(image: Image.Image) -> Image.Image:
        """As MoCo's own code does it, which is faster than torchvision's."""
        return image.filter(ImageFilter.GaussianBlur(0.1 + 1.9 * torch.rand(1).item()))

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale=(0.2, 1)),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([blur], p=0.5),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )


def plain_batches(dataset: Dataset, views: Callable[[object], list[torch.Tensor]], size: int) -> object:
    """The usual loader: webdataset, PIL, and a transform for each image."""
    images = (
        webdataset.WebDataset(dataset.shards, resampled=True, shardshuffle=False)
        .decode("pil")
        .to_tuple("jpg;png;webp")
    )
    return images.map(lambda sample: tuple(views(sample[0]))).batched(size)


def main(folder: Path) -> None:
    dataset, settings, transform = Dataset(folder), Data(train=folder), moco_transform(224)
    plain = iter(plain_batches(dataset, lambda image: [transform(image), transform(image)], BATCH))
    with join(Runtime(device="cpu")) as world:
        torch.set_num_threads(1)
        both = dict.fromkeys(["query", "key"], View("resized", 0.2, "bilinear", colour=True))
        views = ViewMaker(open_reader(dataset, settings), both, settings, 0, world.device)
        order, steps = Sampler(dataset.column("shard"), BATCH, 0), itertools.count()

        def host_side() -> dict[str, torch.Tensor]:
            return views.load(order.ids(next(steps)), 0)

        def everything() -> None:
            batch = views.finish(host_side())
            for name in both:
                batch[name].sub_(torch.tensor(IMAGENET_MEAN)[:, None, None]).div_(
                    torch.tensor(IMAGENET_STD)[:, None, None]
                )

        contenders = {"webdataset + PIL + torchvision": lambda: next(plain), "rcal, host side": host_side}
        race("Loader", contenders | {"rcal, all augmentation": everything}, BATCH)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
