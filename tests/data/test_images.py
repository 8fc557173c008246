import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from fastdet.data import check_dataset, free_path, list_images, open_dataset, output_paths, read_image, write_image
from fastdet.errors import FastdetError
from tests.data.samples import picture, voc_folder, voc_xml, write

ORANGE = (200, 100, 0)


def rotated(path):
    """Stored 40 wide and 80 high with a white top half, and tagged to be shown with that half on the right."""
    image = Image.new("RGB", (40, 80))
    image.paste("white", (0, 0, 40, 40))
    exif = Image.Exif()
    exif[274] = 6
    path.parent.mkdir(exist_ok=True)
    image.save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (6, 4), 77), (77, 77, 77)),
        ("grey_alpha.png", Image.new("LA", (6, 4), (77, 255)), (77, 77, 77)),
        ("bilevel.png", Image.new("1", (6, 4), 1), (255, 255, 255)),
        ("rgba.png", Image.new("RGBA", (6, 4), (*ORANGE, 128)), ORANGE),
        ("cmyk.jpg", Image.new("RGB", (6, 4), ORANGE).convert("CMYK"), ORANGE),
        ("palette.png", Image.new("RGBA", (6, 4), (*ORANGE, 128)).quantize(), ORANGE),
        ("16.png", Image.fromarray(np.full((4, 6), 257 * 77, np.uint16)), (77, 77, 77)),
        ("16_big_endian.tif", Image.fromarray(np.full((4, 6), 257 * 77 + 30, ">u2")), (77, 77, 77)),
        ("float.tif", Image.fromarray(np.full((4, 6), 0.2, np.float32)), (51, 51, 51)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_every_mode_becomes_three_channels_in_range(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    pixels = read_image(tmp_path / name)
    assert (pixels.shape, pixels.dtype) == ((3, 4, 6), torch.uint8)
    assert pixels[:, 2, 3].tolist() == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_boxes_and_pixels_agree_under_exif_rotation(tmp_path, suffix):
    rotated(tmp_path / f"a.{suffix}")
    write(tmp_path / "a.txt", "0 0.75 0.5 0.5 1")
    dataset = open_dataset(tmp_path)
    check_dataset(dataset)
    image, target = dataset[0]
    assert target["boxes"].tolist() == [[40, 0, 80, 40]]
    assert image[:, :, 44:].min() > 240 and image[:, :, :36].max() < 15


@pytest.mark.parametrize("orientation", range(10))
def test_every_exif_orientation_turns_as_pillow_does(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.frombytes("RGB", (3, 2), bytes(range(18))).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        assert np.array_equal(read_image(tmp_path / "a.png").permute(1, 2, 0), ImageOps.exif_transpose(image))


def test_a_size_that_contradicts_the_annotation_names_both_files(tmp_path):
    rotated(voc_folder(tmp_path, xml=voc_xml(size=(40, 80))) / "JPEGImages/a.jpg")
    for use in (check_dataset, lambda dataset: dataset[0]):
        with pytest.raises(FastdetError, match=r"a\.jpg is 80×40, but .*a\.xml says 40×80.*EXIF"):
            use(open_dataset(tmp_path))


def test_the_check_names_every_image_that_cannot_be_used(tmp_path):
    images = voc_folder(tmp_path, "abcde") / "JPEGImages"
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 80, 3), np.uint8))
    for name in "ade":
        (images / f"{name}.jpg").unlink()
    for file in (images / "a.jpg", images / "e.png"):
        noise.save(file)
        write(file, file.read_bytes()[:-300])
    write(images / "c.jpg", "<html>404</html>")
    with pytest.raises(FastdetError, match="4 of 5 images") as error:
        check_dataset(open_dataset(tmp_path))
    error.match(r"(?s)a\.jpg.*truncated.*c\.jpg: not an image.*d\.jpg: the image is missing.*e\.png.*truncated")


@pytest.mark.parametrize("tail", [b"", b"a camera's trailer"])
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"subsampling": 0}, {"subsampling": 1, "quality": 30}, {"keep_rgb": True}]
)
def test_a_jpeg_has_pillows_pixels(tmp_path, options, tail):
    Image.fromarray(torch.randint(256, (37, 53, 3), dtype=torch.uint8).numpy()).save(
        file := tmp_path / "a.jpg", **options
    )
    file.write_bytes(file.read_bytes() + tail)
    with Image.open(file) as image:
        assert np.array_equal(read_image(file).permute(1, 2, 0), image)


def test_a_decompression_bomb_is_refused_from_its_header(tmp_path):
    content = bytearray(picture(tmp_path / "bomb.png").read_bytes())
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(FastdetError, match=r"bomb\.png.*exceeds limit of 178956970 pixels"):
        read_image(write(tmp_path / "bomb.png", bytes(content)))


def test_writing_round_trips_and_never_replaces_a_file(tmp_path):
    image = torch.arange(60, dtype=torch.uint8).reshape(3, 4, 5)
    write_image(image, tmp_path / "new/a.png")
    with pytest.raises(FastdetError, match="cannot write"):
        write_image(image + 1, tmp_path / "new/a.png")
    assert torch.equal(read_image(tmp_path / "new/a.png"), image)


def test_inputs_are_listed_once_from_files_and_folders(tmp_path):
    a, b = picture(tmp_path / "a.JPG"), picture(tmp_path / "[sub]/b.png")
    write(tmp_path / "Thumbs.db", "x")
    assert list_images([tmp_path, a, b.parent]) == [a, b]
    with pytest.raises(FastdetError, match="no such image or folder"):
        list_images([tmp_path / "gone.jpg"])


def test_outputs_are_distinct_and_never_an_existing_file(tmp_path):
    inputs = [picture(tmp_path / name) for name in ("a.jpg", "x/a.jpg", "y/A.jpg", "x/a-2.jpg", "x/b.bmp", "x/b.png")]
    names = [path.name for path in output_paths(inputs, tmp_path)]
    assert names == ["a-2.jpg", "a-3.jpg", "A-4.jpg", "a-2-2.jpg", "b.png", "b-2.png"]
    assert free_path(write(tmp_path / "r.json", "[]")).name == "r-2.json"


@pytest.mark.parametrize(("low", "high", "kind"), [(0, 4095, "u2"), (7400, 7800, "u2"), (-20.0, 45.5, "f4")])
def test_the_range_in_use_fills_8_bits_whatever_a_dead_pixel_holds(tmp_path, low, high, kind):
    values = np.linspace(low, high, 4096).astype(kind).reshape(64, 64)
    values[9, 9], values[8, 8] = 0 if kind == "u2" else np.nan, 65535
    Image.fromarray(values).save(tmp_path / "a.tif")
    pixels = read_image(tmp_path / "a.tif")[0]
    assert (len(pixels.unique()), pixels[32, 0].item()) == (256, pytest.approx(128, abs=1))


def test_16_bit_colour_keeps_its_low_bytes_and_older_models_keep_the_full_range(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = zlib.compress(b"\0" + np.repeat(np.arange(256) * 16, 3).astype(">u2").tobytes())
    chunks = chunk(b"IHDR", struct.pack(">IIBBBBB", 256, 1, 16, 2, 0, 0, 0)), chunk(b"IDAT", rows), chunk(b"IEND", b"")
    file = write(tmp_path / "a.png", b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert read_image(file)[1, 0].tolist() == list(range(256))
    assert read_image(file, "full").max() == 15


@pytest.mark.parametrize("mode", ["L", "I;16", "RGB"])
def test_an_uncompressed_tiff_is_turned_upright(tmp_path, mode):
    image = Image.new(mode, (40, 80))
    image.paste(Image.new(mode, (40, 40), "white" if mode == "RGB" else 255))
    image.save(tmp_path / "a.tif", tiffinfo={274: 6})
    pixels = read_image(tmp_path / "a.tif")
    assert pixels.shape == (3, 40, 80) and pixels[:, :, 40:].min() == 255 and pixels[:, :, :40].max() == 0


@pytest.mark.parametrize("suffix", ["avif", "jp2"])
def test_newer_formats_are_images_of_a_set(tmp_path, suffix):
    picture(tmp_path / f"a.{suffix}")
    assert open_dataset(write(tmp_path / "a.xml", voc_xml()))[0][0].shape == (3, 40, 80)
