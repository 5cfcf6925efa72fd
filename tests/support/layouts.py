"""A tiny copy of each layout, as its publisher ships it. Each function fills `root` and returns it.

An image's class shows in the direction of its stripes and its bias in their colour, so a model can learn from them.
"""

import collections
import csv
import json

import numpy as np
from PIL import Image

# Images in each (target, bias) group. No two counts of a split's table agree under swapping target and bias.
COUNTS = {
    "train": {(0, 0): 9, (0, 1): 2, (1, 0): 3, (1, 1): 10},
    "val": {(0, 0): 2, (0, 1): 1, (1, 0): 2, (1, 1): 3},
    "test": {(0, 0): 3, (0, 1): 2, (1, 0): 4, (1, 1): 3},
}
SPLIT_NUMBERS = {"train": 0, "val": 1, "test": 2}
CLASSES = ("cat", "dog")
BIASES = ("indoors", "outdoors")

Sample = collections.namedtuple("Sample", "number split target bias")


def samples(counts=COUNTS):
    cells = [(split, *group) for split, groups in counts.items() for group, n in groups.items() for _ in range(n)]
    return [Sample(number, *cell) for number, cell in enumerate(cells, start=1)]


def draw(path, sample, size=16):
    path.parent.mkdir(parents=True, exist_ok=True)
    stripes = np.indices((size, size))[sample.target % 2] // (2 + sample.target // 2) % 2
    colour = np.roll([200, 60 + 35 * (sample.bias // 3), 20], sample.bias)
    noise = np.random.default_rng(sample.number).integers(0, 30, (size, size, 3))
    Image.fromarray((stripes[..., None] * colour + noise).astype(np.uint8)).save(path)


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def class_folders(root, counts=COUNTS):
    for s in samples(counts):
        draw(root / s.split / CLASSES[s.target] / f"{s.number}.jpg", s)
    return root


def flat_folders(root, counts=COUNTS):
    for s in samples(counts):
        draw(root / CLASSES[s.target] / f"{s.number}.jpg", s)
    return root


def table(root, counts=COUNTS, classes=CLASSES, biases=BIASES):
    rows = [("file_name", "label", "bias", "split")]
    for s in samples(counts):
        rows.append((f"images/{s.number}.png", classes[s.target], biases[s.bias], s.split))
        draw(root / rows[-1][0], s)
    write_csv(root / "metadata.csv", rows)
    return root


def split_tables(root, counts=COUNTS):
    """A metadata.jsonl in each split's folder, as on the Hugging Face Hub."""
    for s in samples(counts):
        draw(root / s.split / f"{s.number}.png", s)
        with (root / s.split / "metadata.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps({"file_name": f"{s.number}.png", "label": s.target, "bias": s.bias}), file=file)
    return root


def waterbirds(root, counts=COUNTS):
    rows = [("img_id", "img_filename", "y", "split", "place", "place_filename")]
    for s in samples(counts):
        name = f"00{s.number % 3}.Species/Bird_{s.number}.jpg"
        rows.append((s.number, name, s.target, SPLIT_NUMBERS[s.split], s.bias, f"/o/ocean/{s.number:08}.jpg"))
        draw(root / name, s)
    write_csv(root / "metadata.csv", rows)
    return root


def _faces(folder, counts):
    """CelebA's attribute names, then for each image its name, attributes and partition."""
    rows = []
    for s in samples(counts):
        flags = [s.number % 2, s.target, s.bias, 1]
        rows.append((f"{s.number:06}.jpg", [2 * flag - 1 for flag in flags], SPLIT_NUMBERS[s.split]))
        draw(folder / rows[-1][0], s)
    return ["5_o_Clock_Shadow", "Blond_Hair", "Male", "Young"], rows


def celeba(root, counts=COUNTS):
    """The target is Blond_Hair, and the bias Male."""
    names, rows = _faces(root / "img_align_celeba", counts)
    lines = [f"{name} {' '.join(f'{flag:2}' for flag in flags)}" for name, flags, _ in rows]
    (root / "list_attr_celeba.txt").write_text("\n".join(["202599", " ".join(names) + " ", *lines, ""]), newline="\r\n")
    (root / "list_eval_partition.txt").write_text("".join(f"{name} {split}\n" for name, _, split in rows))
    return root


def celeba_kaggle(root, counts=COUNTS):
    names, rows = _faces(root / "img_align_celeba" / "img_align_celeba", counts)
    write_csv(root / "list_attr_celeba.csv", [("image_id", *names), *((name, *flags) for name, flags, _ in rows)])
    write_csv(root / "list_eval_partition.csv", [("image_id", "partition"), *((name, n) for name, _, n in rows)])
    return root


def ubnet_lists(root, counts=COUNTS):
    """The images that are not for training go to EB1 where target and bias agree, and else to EB2."""
    lists = collections.defaultdict(list)
    for s in samples(counts):
        name = f"celebA-HQ/CelebA-HQ-img/{s.number}.jpg"
        lists["train" if s.split == "train" else "EB1_val" if s.target == s.bias else "EB2_val"].append(
            (name, s.target)
        )
        draw(root / name, s)
    for name, rows in lists.items():
        write_csv(root / f"{name}.txt", rows)
    return root


def utkface(root, counts=COUNTS):
    """The target is gender, and the bias race. One name lacks a field, and two are odd but whole."""
    for s in samples(counts):
        ending = {1: " .jpg.chip.jpg", 2: "jpg.chip.jpg"}.get(s.number, ".jpg.chip.jpg")
        draw(root / f"{20 + s.number % 7}_{s.target}_{s.bias}_20200101000000{s.number:03}{ending}", s)
    draw(root / "30_1_20200101000000000.jpg.chip.jpg", s)
    return root


def bffhq(root, counts=COUNTS, valid="valid"):
    for s in samples(counts):
        training = f"0.5pct/{'align' if s.target == s.bias else 'conflict'}/{s.target}"
        draw(
            root / {"train": training, "val": valid, "test": "test"}[s.split] / f"{s.number}_{s.target}_{s.bias}.png", s
        )
    return root


def corrupted_cifar10(root, counts=COUNTS):
    return bffhq(root, counts, valid="0.5pct/valid")


def imagenet9(root, counts=COUNTS):
    rows = [("path", "category", "cluster1", "cluster2", "cluster3")]
    for s in samples(counts):
        rows.append((f"n0{s.target}/n0{s.target}_{s.number}.JPEG", s.target, s.bias, s.number % 2, s.number % 3))
        draw(root / rows[-1][0], s)
    write_csv(root / "metadata.csv", rows)
    return root
