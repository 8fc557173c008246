import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.testing import assert_close

from fastdet.data import read_image
from fastdet.errors import FastdetError
from fastdet.inference.inputs import as_tensors
from tests.models import small

CASCADE = "hr-cascade-rcnn-w18"
RGB = np.random.RandomState(0).randint(0, 256, (40, 60, 3), np.uint8)
GREY, ALPHA = RGB[..., 0], RGB[..., 1]
DEEP = GREY.astype(np.uint16) * 16  # 12 bits in use


def pixels(image, model=None):
    (tensor,) = as_tensors(model or small.shared(CASCADE), image)
    return tensor


def test_every_kind_of_image_gives_the_tensors_detections(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.png")
    model, tensor = small.shared(CASCADE), read_image(path)
    for predict in (model.predict, model.optimize().predict):
        (wanted,) = predict([tensor])
        assert len(wanted["scores"]) > 0
        for image in (tensor, path, str(path), Image.fromarray(RGB), RGB):
            assert_close(predict(image), [wanted], atol=0, rtol=0)
        assert_close(predict([path, RGB, tensor], batch_size=1), [wanted] * 3, atol=0, rtol=0)
        assert_close(predict(np.stack([RGB, RGB]), batch_size=1), [wanted] * 2, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("array", "pixel_range"),
    [(x, "used") for x in (GREY, np.dstack([GREY, ALPHA]), np.dstack([RGB, ALPHA]), DEEP)] + [(DEEP, "full")],
)
def test_arrays_and_pil_images_read_as_their_files_do(tmp_path, array, pixel_range):
    model = small.shared(CASCADE) if pixel_range == "used" else small.create(CASCADE, pixel_range=pixel_range)
    Image.fromarray(array).save(path := tmp_path / "a.png")
    with Image.open(path) as opened:
        for image in (path, opened, array):
            assert pixels(image, model).equal(read_image(path, pixel_range))


def test_arrays_of_any_layout():
    wanted, frozen = torch.from_numpy(RGB).permute(2, 0, 1), RGB.copy()
    frozen.flags.writeable = False
    for array in (frozen, RGB[..., ::-1].copy()[..., ::-1], np.asfortranarray(RGB), RGB / 255):
        assert pixels(array).equal(wanted)
    for array in (DEEP.astype(">u2"), DEEP[..., None], np.dstack([DEEP] * 3 + [0 * DEEP + 65535])):
        assert (pixels(array).int() - pixels(DEEP)).abs().max() <= 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_a_pil_image_is_turned_upright_once(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(RGB).save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert read_image(path).shape == (3, 60, 40)
    with Image.open(path) as opened:
        for image in (opened, opened, opened.convert("RGB")):
            assert pixels(image).equal(read_image(path))


def test_images_are_taken_as_their_turn_comes():
    model, taken, seen = small.shared(CASCADE), [], []
    with model.register_forward_pre_hook(lambda *_: seen.append(len(taken))):
        model.predict((taken.append(0) or RGB for _ in range(5)), batch_size=2)
    assert seen == [2, 4, 5]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("no-such.jpg", "no-such.jpg: the image is missing"),
        (".", "is a folder"),
        (None, "an image or a list of images, got a NoneType"),
        ([RGB, None], "image 1 must be a path.*got a NoneType"),
        (RGB.transpose(2, 0, 1), r"1 to 4 channels, got \[3, 40, 60\]"),
        (RGB[:0], r"got \[0, 60, 3\]"),
        (RGB.astype(np.int64), "got int64"),
    ],
)
def test_bad_images_are_named(images, message):
    with pytest.raises(FastdetError, match=message):
        small.shared(CASCADE).predict(images)


def test_a_pil_image_of_a_damaged_file_is_named(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:-600])
    with Image.open(path) as opened, pytest.raises(FastdetError, match=r"image 0: cannot read the image.*truncated"):
        small.shared(CASCADE).predict(opened)
