import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import v2

from rcal_dist.config.schema import Data
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.data.transforms import colour, crops, strong
from rcal_dist.data.transforms.central import View as CentralView
from rcal_dist.data.transforms.views import View, ViewMaker
from tests.support.commands import succeeds
from tests.support.images import picture, write_file


@pytest.mark.parametrize("size", [(256, 400), (32, 32), (20, 400)])
def test_crops_have_torchvisions_distribution(size):
    torch.manual_seed(0)
    image = torch.empty(3, *size)
    expected = np.array(
        [v2.RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    )
    random = np.random.default_rng(0).random((3000, crops.NUM_DRAWS), np.float32)
    found = crops.resized_boxes(np.full((3000, 2), size), 0.2, random)
    assert max(ks_2samp(found[:, side], expected[:, side]).statistic for side in range(4)) < 0.04


def test_a_shifted_crop_equals_numpys_mirrored_padding():
    image = np.random.default_rng(0).integers(256, size=(8, 10, 3), dtype=np.uint8)
    padded = np.pad(image, ((3, 3), (3, 3), (0, 0)), mode="symmetric")
    for top, left in np.ndindex(7, 9):
        found = crops.cut(image, [top - 3, left - 3, 8, 8], 8, "bicubic")
        np.testing.assert_array_equal(found, padded[top : top + 8, left : left + 8])


def test_colours_have_torchvisions_distribution():
    torch.manual_seed(0)
    image = v2.functional.to_image(Image.open(io.BytesIO(picture(1, (150, 110, 80), (16, 16))))) / 255
    peer = v2.Compose([v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), v2.RandomGrayscale(0.2)])
    expected = torch.stack([peer(image) for _ in range(2000)])
    found = colour.distort(image.expand(2000, -1, -1, -1), colour.colour_parameters(torch.rand(2000, 8), 16))

    def quantiles(images):
        chroma = (images.amax(1) - images.amin(1)).mean((1, 2))
        measures = torch.column_stack([images.mean((2, 3)), images.mean(1).std((1, 2)), chroma])
        return measures.quantile(torch.tensor([0.05, 0.3, 0.5, 0.7, 0.95]), 0)

    torch.testing.assert_close(quantiles(found), quantiles(expected), atol=0.03, rtol=0)


@pytest.mark.parametrize("blur", [colour.blur_at_once, colour.blur_in_turn])
def test_blur_equals_torchvisions(blur):
    torch.manual_seed(0)
    images, sigmas = torch.rand(5, 3, 224, 224), [0, 0.1, 0.4, 1.0, 2.0]
    found = blur(images.clone(), torch.tensor(sigmas))
    expected = [
        v2.functional.gaussian_blur(x, 23, s) if s else x for x, s in zip(images, sigmas, strict=True)
    ]
    torch.testing.assert_close(found, torch.stack(expected), atol=2 / 255, rtol=0)


@pytest.mark.parametrize(("size", "blurred"), [(64, False), (96, True)])
def test_only_large_views_are_blurred(size, blurred):
    images = torch.rand(1, 3, size, size)
    only_blur = torch.cat([torch.eye(3).flatten(), torch.tensor([0, 0.8])])[None]
    assert torch.allclose(colour.distort(images, only_blur), images) != blurred


@pytest.mark.parametrize(
    ("draws", "angle", "shear"), [([0.9, 1, 1], 0, 0), ([0, 1, 0.5], 30, 0), ([0, 0.5, 1], 0, 0.3)]
)
def test_strong_augmentation_is_pillows_warp_with_a_grey_square(draws, angle, shear):
    pixels = np.random.default_rng(0).random((32, 32), np.float32)
    padded = Image.fromarray(np.pad(pixels, 16, mode="symmetric"))
    sheared = padded.transform((64, 64), Image.AFFINE, (1, shear, -32 * shear, 0, 1, 0), Image.BILINEAR)
    expected = np.array(sheared.rotate(angle, Image.BILINEAR))[16:48, 16:48]
    expected[:12, 8:24] = 0.5  # Centred on row 4 and column 16.
    images = torch.from_numpy(pixels).expand(1, 3, -1, -1)
    found = strong.warp_and_cut_out(images, torch.tensor([[*draws, 0.5, 0.125]]))
    np.testing.assert_allclose(found[0, 1], expected, atol=1e-4)


def test_central_view_equals_pillows():
    data = picture(0, size=(120, 80))
    expected = Image.open(io.BytesIO(data)).crop((30, 10, 90, 70)).resize((32, 32), Image.Resampling.BICUBIC)
    assert np.abs(CentralView(32, 0.75).of(data).numpy() - np.asarray(expected, int)).max() <= 1


@pytest.mark.parametrize("warped", [False, True])
@pytest.mark.parametrize("crop", ["shift", "resized"])
def test_resident_views_equal_those_from_shards(tmp_path, crop, warped):
    for number in range(16):
        write_file(tmp_path / "images" / "a" / f"{number}.png", picture(number, size=(32, 32)))
    succeeds("pack", tmp_path / "images", tmp_path / "set")
    results = []
    for resident in False, True:
        data = Data(train=tmp_path / "set", image_size=32, resident=resident)
        reader = open_reader(Dataset(data.train), data)
        view = View(crop, 0.2, "bilinear", colour=True, strong=warped)
        views = ViewMaker(reader, {"view": view}, data, 0, torch.device("cpu"))
        results.append(views.finish(views.load(np.arange(16), epoch=3))["view"])
    torch.testing.assert_close(*results, atol=4 / 255, rtol=0)
