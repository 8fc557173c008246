"""PASCAL VOC XML: the devkit's layout with one or several years, RTTS, and the exports of labelling tools."""

import os
import re
from collections import defaultdict
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from fastdet.data.dataset import Dataset
from fastdet.data.folders import Folders, fold, image_stem, parts
from fastdet.data.images import IMAGE_SUFFIXES
from fastdet.data.parsing import (
    parse_flag,
    parse_name,
    parse_number,
    parse_size,
    read_bytes,
    read_head,
    read_lines,
    reading,
)
from fastdet.data.readers.base import WHOLE, Collector, Layout, Object, Vocabulary
from fastdet.errors import FastdetError

_XML_FOLDERS = ("Annotations", "annotation", "annotations_xml", "xml", "xmls", "labels")
_YEAR = re.compile(r"voc[-_ ]?\d{4}", re.IGNORECASE)
_CLASS_LIST_LINE = re.compile(r".*\s(-1|0|1)")


class _Annotation(NamedTuple):
    filename: str
    size: tuple[int, int] | None
    objects: list[tuple[str, tuple[float, float, float, float], bool]]  # name, box, difficult


def find(path: Path, folders: Folders) -> Layout | None:
    if path.is_file():
        if path.suffix.lower() != ".xml":
            return None
        return Layout({WHOLE: partial(_Reader(folders, {path: path.parent}, whole_folders=False).read, [path])})
    years = [folder for folder in folders.subfolders(path) if _YEAR.fullmatch(folder.name)]
    homes = {root: home for root in years or [path] if (home := _xml_folder(root, folders))}
    # Exports keep each split in a folder: train/, train/annotations/ or annotations/train/.
    parent = next(iter(homes.values()), path)
    by_split = {} if years else {f.name: h for f in folders.split_folders(parent) if (h := _xml_folder(f, folders))}
    files = {home: folders.files(home, {".xml"}, depth=3) for home in (by_split or homes).values()}
    reader = _Reader(folders, {file: home for home in files for file in files[home]})
    if not reader.homes:
        return None
    splits = {name: partial(reader.read, files[home]) for name, home in by_split.items()}
    lists: dict[str, list[tuple[Path, Path]]] = defaultdict(list)
    for root, home in homes.items():
        for file in _split_lists(home.parent if home == root else root, folders):
            lists[file.stem].append((file, home))
            if years:
                lists[f"{root.name}/{file.stem}"].append((file, home))
    splits = {name: partial(reader.read_listed, listed) for name, listed in lists.items()} | splits
    return Layout(splits | {WHOLE: partial(reader.read, list(reader.homes))})


def _xml_folder(root: Path, folders: Folders) -> Path | None:
    for name in _XML_FOLDERS:
        if (home := folders.child(root, name)) and folders.files(home, {".xml"}, depth=3):
            return home
    return root if any(b"<annotation" in read_head(file) for file in folders.files(root, {".xml"})[:5]) else None


def _split_lists(root: Path, folders: Folders) -> list[Path]:
    home = folders.child(root, "ImageSets", "Main") or folders.child(root, "ImageSets")
    files = folders.files(home, {".txt"}) if home else []
    stems = {file.stem for file in files}
    # Beside train.txt the devkit has cat_train.txt, which marks each image 1, 0 or -1 and is no split.
    return [file for file in files if not (file.stem.rpartition("_")[2] in stems - {file.stem} and _marks(file))]


def _marks(file: Path) -> bool:
    return all(_CLASS_LIST_LINE.fullmatch(line) for _, line in read_lines(file)[:5])


class _Reader:
    def __init__(self, folders: Folders, homes: dict[Path, Path], *, whole_folders: bool = True) -> None:
        self.folders = folders
        self.homes = homes  # each XML file's annotation folder
        self.whole_folders = whole_folders

    @cached_property
    def _parsed(self) -> dict[Path, _Annotation | FastdetError]:
        """Every split's files, so that a class has one label in all of them. A bad file stops only its own splits."""
        parsed: dict[Path, _Annotation | FastdetError] = {}
        for file in self.homes:
            try:
                parsed[file] = _parse(file)
            except FastdetError as error:
                parsed[file] = error
        return parsed

    def read_listed(self, lists: list[tuple[Path, Path]]) -> Dataset:
        files = []
        for listing, home in lists:
            names = {_name(file, home): file for file in self.folders.files(home, {".xml"}, depth=3)}
            folded = {fold(name): file for name, file in names.items()}
            for row, line in read_lines(listing):
                steps = parts(image_stem(line).removesuffix(".xml"))
                tails = ("/".join(steps[start:]) for start in range(len(steps)))
                if not (file := next(filter(None, (names.get(t) or folded.get(fold(t)) for t in tails)), None)):
                    raise FastdetError(f"{listing}, line {row}: {line!r} has no XML file in {home}")
                files.append(file)
        return self.read(list(dict.fromkeys(files)), listed=True)

    def read(self, files: list[Path], *, listed: bool = False) -> Dataset:
        valid = {file: parsed for file, parsed in self._parsed.items() if isinstance(parsed, _Annotation)}
        vocabulary = Vocabulary(name for annotation in valid.values() for name, _, _ in annotation.objects)
        names: dict[Path, dict[Path, str]] = defaultdict(dict)
        for file in files:
            names[self.homes[file]][file] = _name(file, self.homes[file])
        collector = Collector()
        for home, group in names.items():
            images = self.folders.image_home(home, list(group.values()), [home.name] if home.name else [])
            for file, name in group.items():
                if isinstance(annotation := self._parsed[file], FastdetError):
                    raise annotation
                objects = [Object(b, vocabulary.label(n, file, collector), hard) for n, b, hard in annotation.objects]
                collector.add(name, self._image(images, name, annotation.filename), file, annotation.size, objects)
            if self.whole_folders and not listed:
                used = {record.image for record in collector.records}
                for image in self.folders.files(images, IMAGE_SUFFIXES):
                    if image not in used:
                        collector.note("images left out: no annotation file", image)
        return collector.dataset("VOC", vocabulary.names)

    def _image(self, folder: Path, name: str, filename: str) -> Path:
        # <filename> is often stale, so it only settles between a.jpg and a.png.
        return self.folders.find_image(folder, name, preferred=filename) or folder / f"{image_stem(name)}.jpg"


def _name(file: Path, home: Path) -> str:
    return "/".join([*file.parts[len(home.parts) : -1], os.path.splitext(file.name)[0]])


def _parse(file: Path) -> _Annotation:
    content = read_bytes(file).lstrip()
    with reading(file):
        if b"<!ENTITY" in content.replace(b"\0", b""):
            raise ValueError("declares XML entities, which annotations never need and which can expand without bound")
        try:
            root = ElementTree.fromstring(content)
        except (ElementTree.ParseError, LookupError) as error:
            raise ValueError(f"not well-formed XML: {error}") from error
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if root.tag != "annotation" and root.find("object") is None:
            raise ValueError(f"not a PASCAL VOC annotation: its root is <{root.tag}>, not <annotation>")
        size = parse_size(root.findtext("size/height"), root.findtext("size/width"))
    objects = []
    # Direct children only: a person's <part>s have names and boxes too.
    for number, element in enumerate(root.findall("object") + root.findall("objects/object"), 1):
        with reading(f"{file}, object {number}"):
            x1, y1, x2, y2 = (parse_number(_text(element, f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
            difficult = parse_flag(element.findtext("difficult"))
            objects.append((parse_name(_text(element, "name")), (x1, y1, x2, y2), difficult))
    return _Annotation(root.findtext("filename", "").strip(), size, objects)


def _text(element: ElementTree.Element, path: str) -> str:
    if (text := element.findtext(path)) is None:
        raise ValueError(f"<{path.replace('/', '><')}> is missing")
    return text
