"""TIFFs as GDAL and cameras write them, and the rule that takes deep pixels to 8 bits."""

import av
import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from fastdet.data import Dataset, read_frames, read_image
from fastdet.data.depth import read_depth
from fastdet.data.images import read_size
from fastdet.errors import FastdetError
from fastdet.inference.inputs import as_tensor
from fastdet.models import configure
from fastdet.training.pixel_range import fit_pixel_range
from tests.data.clips import cut
from tests.models import small

RGB = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
RGB[0, :4], RGB[1, :4] = 0, 255  # so that the range in use is all of it
THERMAL = 7400 + RGB[..., 0].astype(np.uint16) * 2
NODATA = 42113


def bytes_of(image):
    return image.permute(1, 2, 0).numpy()


@pytest.mark.parametrize("layout", ["contig", "separate"])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("u1", {"compression": "packbits"}),
        ("<u2", {}),
        (">u2", {"compression": "lzw", "predictor": True}),
        ("i2", {"compression": "zlib", "tile": (16, 16)}),
        ("u4", {"compression": "zstd", "bigtiff": True}),
        ("f4", {"compression": "zlib", "predictor": True}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_three_bands_are_the_picture_however_they_are_stored(tmp_path, layout, photometric, kind, options):
    values = (RGB if kind == "u1" else RGB.astype(int) * 8 + (100 if "u" in kind else -900)).astype(kind)
    values = values.transpose(2, 0, 1) if layout == "separate" else values
    tifffile.imwrite(tmp_path / "a.tif", values, photometric=photometric, planarconfig=layout, **options)
    assert np.array_equal(bytes_of(read_image(tmp_path / "a.tif")), RGB)
    assert read_size(tmp_path / "a.tif", verify=True) == (32, 48)


@pytest.mark.parametrize(("bands", "used"), [(2, [0, 0, 0]), (4, [0, 1, 2]), (8, [0, 1, 2])])
def test_other_numbers_of_bands_are_read_with_a_note(tmp_path, bands, used):
    values = np.dstack([RGB.astype(np.uint16) * 8] + [np.full((32, 48), 60_000, np.uint16)] * 5)[..., :bands]
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", planarconfig="contig")
    with pytest.warns(UserWarning, match=f"of a TIFF's {bands} bands, the first"):
        assert np.array_equal(bytes_of(read_image(tmp_path / "a.tif")), RGB[..., used])


@pytest.mark.parametrize(
    ("mode", "options"),
    [(mode, {"compression": "tiff_lzw"}) for mode in ("1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr", "LAB")]
    + [("1", {"compression": "group4"}), ("RGB", {"compression": "jpeg"}), ("YCbCr", {"compression": "jpeg"})]
    + [("L", {"tiffinfo": {262: 0}})]
    + [("RGB", {"tiffinfo": {274: orientation}}) for orientation in range(2, 9)],
)
@pytest.mark.filterwarnings("error")
def test_an_8_bit_tiff_looks_as_it_does_in_pillow(tmp_path, mode, options):
    Image.fromarray(RGB[:4, :6]).resize((48, 32)).convert(mode).save(tmp_path / "a.tif", **options)
    with (tmp_path / "a.tif").open("rb") as file, Image.open(file) as image:
        wanted = np.array(ImageOps.exif_transpose(image).convert("RGB"), int)
    assert np.abs(bytes_of(read_image(tmp_path / "a.tif")) - wanted).mean() < 1


@pytest.mark.parametrize(
    ("kind", "nodata", "text"), [("f4", -9999, "-9999"), ("f4", -3.4028235e38, "-3.402823e+38"), ("u2", 65535, "65535")]
)
def test_declared_no_data_is_black_and_no_part_of_the_range(tmp_path, kind, nodata, text):
    values = np.pad(THERMAL.astype(kind), 8, constant_values=nodata)
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(NODATA, "s", 0, text)])
    for pixel_range in (None, (7400, 7910)):
        assert np.array_equal(read_image(tmp_path / "a.tif", pixel_range)[0], np.pad(RGB[..., 0], 8))
    assert read_depth(tmp_path / "a.tif", 48, 64)[8:-8].max() == (7910 if kind == "f4" else 7910 / 256)


@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "rowsperstrip": 4}])
def test_a_tiff_that_is_cut_short_is_refused(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", THERMAL, **options)
    for share in (0.9, 0.02, 0.1):
        with pytest.raises(FastdetError, match=r"a\.tif: cannot read the image"):
            read_size(cut(tmp_path / "a.tif", share), verify=True)


def test_a_tiff_too_large_is_refused_from_its_header(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", THERMAL)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    with pytest.raises(FastdetError, match="exceeds limit of 1000 pixels"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(("suffix", "bands"), [("png", [0, 1, 2]), ("png", [0, 1]), ("jp2", [0, 1, 2])])
def test_deep_colour_keeps_its_low_bytes(tmp_path, suffix, bands):
    imagecodecs.imwrite(tmp_path / f"a.{suffix}", np.ascontiguousarray(RGB[..., bands].astype(np.uint16) + 7400))
    assert np.array_equal(bytes_of(read_image(tmp_path / f"a.{suffix}")), RGB[..., bands if bands[2:] else [0] * 3])


@pytest.mark.parametrize("pixel_range", ["used", "full", (7000, 8020)])
@pytest.mark.parametrize("colour", [False, True])
def test_a_model_sees_files_arrays_and_video_alike(tmp_path, pixel_range, colour):
    model = small.create("cascade-rcnn-r50", backbone="resnet10t", pixel_range=pixel_range)
    values, stored = (7400 + RGB.astype(np.uint16) * 2, "gbrp16le") if colour else (THERMAL, "gray16le")
    imagecodecs.imwrite(path := tmp_path / "a.png", values)
    tifffile.imwrite(tmp_path / "a.tif", values)
    with av.open(tmp_path / "a.mkv", "w") as file:
        stream = file.add_stream("ffv1", 25, width=48, height=32, pix_fmt=stored)
        file.mux(stream.encode(av.VideoFrame.from_ndarray(values, stored)) + stream.encode())
    dataset = Dataset.from_records([{"image": path, "boxes": [], "labels": []}], ["a"])
    frames = [frame.image for name in ("a.mkv", "a.tif") for frame in read_frames(tmp_path / name)]
    wanted = read_image(path, pixel_range)
    assert len(wanted.unique()) >= {"full": 3, "used": 250}.get(pixel_range, 125)
    for image in (
        path,
        Image.open(path),
        Image.open(tmp_path / "a.tif"),
        values,
        values.astype(np.int32),
        read_image(path),
        dataset[0][0],
        *frames,
    ):
        assert (as_tensor(model, image).int() - wanted).abs().max() <= (pixel_range == "full")


def test_what_was_drawn_on_an_image_or_read_by_a_named_range_stays(tmp_path):
    model = small.create("cascade-rcnn-r50", backbone="resnet10t", pixel_range=(0, 20_000))
    Image.fromarray(THERMAL).save(tmp_path / "a.png")
    drawn, named = read_image(tmp_path / "a.png"), read_image(tmp_path / "a.png", "used")
    drawn[:, 5:9] = 0
    assert as_tensor(model, drawn) is drawn and as_tensor(model, named) is named


def test_floats_outside_0_to_1_are_read_as_in_a_file(tmp_path):
    model = small.create("cascade-rcnn-r50", backbone="resnet10t")
    tifffile.imwrite(tmp_path / "a.tif", heights := np.where(RGB[..., 1] > 250, np.nan, THERMAL / 7).astype("f4"))
    assert torch.equal(as_tensor(model, heights), read_image(tmp_path / "a.tif"))


@pytest.mark.parametrize(("labelled", "high"), [([20, 20, 30, 30], 7910), ([4, 4, 6, 6], 30_000)])
def test_the_fitted_range_holds_the_scene_and_the_objects_but_no_glint(tmp_path, labelled, high):
    glinting = THERMAL.copy()
    glinting[4:6, 4:6] = 30_000
    for name, values in (("a.png", THERMAL), ("b.png", glinting), ("c.png", RGB)):
        Image.fromarray(values).save(tmp_path / name)
    records = [{"image": path, "boxes": [labelled], "labels": [0]} for path in sorted(tmp_path.iterdir())]
    (fitted,) = fit_pixel_range(Dataset.from_records(records, ["a"])).values()
    assert fitted == pytest.approx((7400, high), abs=10)
    assert torch.equal(*(read_image(tmp_path / name, fitted)[:, 8:] for name in ("a.png", "b.png")))
    assert fit_pixel_range(Dataset.from_records(records[2:], ["a"])) == {}


@pytest.mark.parametrize("pixel_range", [(5, 5), (0, float("inf")), (1, 2, 3), "all"])
def test_a_bad_range_is_named(pixel_range):
    with pytest.raises(FastdetError, match="pixel_range must be"):
        configure("ssd300", pixel_range=pixel_range)
