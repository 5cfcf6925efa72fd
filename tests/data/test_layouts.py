"""Each layout as its publisher ships it."""

import collections
import shutil

import pytest

from tests.data.groups import counts, problems, rows
from tests.support import layouts
from tests.support.layouts import COUNTS
from ubnet_fast.data import DataError, DataOptions, read_data

CELEBA = {"target": "Blond_Hair", "bias": "Male"}
UTKFACE = {"target": "gender", "bias": "race"}
ALL = dict(sum(map(collections.Counter, COUNTS.values()), collections.Counter()))
SAMPLE = layouts.samples()[0]


def by_split(table):
    return {name: counts(split) for name, split in table.splits.items()}


def sizes(splits):
    return {name: len(split) for name, split in splits.items()}


@pytest.mark.parametrize("wrapped", [False, True], ids=["itself", "in the archive's folder"])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("split_tables", {}),
        ("waterbirds", {}),
        ("celeba", CELEBA),
        ("celeba_kaggle", CELEBA),
        ("bffhq", {}),
        ("corrupted_cifar10", {}),
    ],
)
def test_groups_and_splits(tmp_path, layout, options, wrapped):
    getattr(layouts, layout)(tmp_path / "inner" if wrapped else tmp_path)
    table = read_data(tmp_path, DataOptions(**options))
    assert (table.classes, table.bias_values) == (("0", "1"), ("0", "1"))
    assert by_split(table) == COUNTS
    assert table.counts().tolist() == [[9, 2], [3, 10]]


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_class_folders_among_litter(tmp_path, val):
    root = layouts.class_folders(tmp_path)
    (root / "val").rename(root / val)
    for name in (
        "train/.ipynb_checkpoints/1.jpg",
        "train/cat/.ipynb_checkpoints/1.jpg",
        "__MACOSX/train/cat/1.jpg",
        "train/__MACOSX/1.jpg",
        "train/cat/._1.jpg",
        "train/.DS_Store",
        "train/dog/Thumbs.db",
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"litter")
    (root / "train/cat/1.jpg").rename(root / "train/cat/1.JPG")
    (root / "train/bird").mkdir()
    table = read_data(root)
    assert (table.classes, table.bias_values, table.counts(), table.notes) == (("cat", "dog"), None, None, ())
    assert by_split(table) == {
        "train": {(0, None): 11, (1, None): 13},
        "val": {(0, None): 3, (1, None): 5},
        "test": {(0, None): 5, (1, None): 7},
    }


def test_a_class_absent_from_a_split_does_not_shift_the_others(tmp_path):
    shutil.rmtree(layouts.class_folders(tmp_path) / "test/cat")
    assert counts(read_data(tmp_path).splits["test"]) == {(1, None): 7}


def test_what_class_folders_leave_out_is_said(tmp_path):
    root = layouts.class_folders(tmp_path)
    layouts.draw(root / "test/loose.jpg", SAMPLE)
    layouts.draw(root / "extra/cat/1.jpg", SAMPLE)
    (root / "train/cat/1.heic").touch()
    assert read_data(root).notes == (
        "Left out 1 folder beside the splits: extra.",
        "Left out 1 image in no class's folder: test/loose.jpg.",
        "Left out 1 file of no known image type: train/cat/1.heic.",
    )


def test_a_class_may_be_called_train(tmp_path):
    (layouts.flat_folders(tmp_path) / "dog").rename(tmp_path / "train")
    assert read_data(tmp_path).classes == ("cat", "train")


def test_splits_without_labels_are_not_classes(tmp_path):
    for name in ("train/1.jpg", "test/2.jpg"):
        layouts.draw(tmp_path / name, SAMPLE)
    (tmp_path / "labels.csv").touch()
    [problem] = problems(tmp_path)
    assert "no labelled images" in problem and "If labels.csv holds the labels, pass it as --labels" in problem


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = layouts.flat_folders(tmp_path / "data")
    layouts.draw(tmp_path / "elsewhere/1.jpg", SAMPLE)
    (root / "cat/more").symlink_to(tmp_path / "elsewhere")
    (root / "cat/up").symlink_to(root)
    assert counts(read_data(root, unsplit="train").splits["train"]) == {(0, None): 20, (1, None): 25}


def test_the_seed_alone_draws_the_splits(tmp_path):
    table = read_data(layouts.flat_folders(tmp_path / "here"))
    assert by_split(table) == {
        "train": {(0, None): 15, (1, None): 21},
        "val": {(0, None): 2, (1, None): 2},
        "test": {(0, None): 2, (1, None): 2},
    }
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert rows(read_data(moved)) == rows(table) != rows(read_data(moved, seed=1))
    assert sizes(read_data(moved, unsplit="test", classes=table.classes).splits) == {"test": 44}


def test_naming_a_bias_does_not_move_images_between_splits(tmp_path):
    layouts.utkface(tmp_path)
    plain, biased = (read_data(tmp_path, DataOptions(**options)) for options in ({"target": "gender"}, UTKFACE))
    assert plain.splits["test"].paths == biased.splits["test"].paths


def test_validation_is_held_out_of_training_when_there_is_none(tmp_path):
    table = read_data(layouts.table(tmp_path, {"train": COUNTS["train"], "test": COUNTS["test"]}))
    held = table.with_validation(3)
    assert sizes(held.splits) == {"train": 22, "val": 2, "test": 12} and held.with_validation(4) is held
    assert sorted(held.splits["train"].paths + held.splits["val"].paths) == table.splits["train"].paths
    with pytest.raises(DataError, match="no class has a training image to spare"):
        read_data(layouts.table(tmp_path, {"train": {(0, 0): 1, (1, 1): 1}})).with_validation()


def test_a_model_s_classes_decide_the_indices(tmp_path):
    layouts.class_folders(tmp_path, {"test": {(1, 0): 2}})
    assert read_data(tmp_path, classes=["ant", "cat", "dog"]).splits["test"].targets.tolist() == [2, 2]
    with pytest.raises(DataError, match=r"'dog' \(2 images\) is never seen in training"):
        read_data(tmp_path, classes=["ant", "cat"])
    assert "no training images" in problems(tmp_path)[0]


def test_celeba_in_the_authors_three_folders(tmp_path):
    layouts.celeba(tmp_path)
    for folder, name in (
        ("Anno", "list_attr_celeba.txt"),
        ("Eval", "list_eval_partition.txt"),
        ("Img", "img_align_celeba"),
    ):
        (tmp_path / folder).mkdir()
        (tmp_path / name).rename(tmp_path / folder / name)
    assert by_split(read_data(tmp_path, DataOptions(**CELEBA))) == COUNTS


def test_an_attribute_of_celeba_is_a_flag(tmp_path):
    file = layouts.celeba_kaggle(tmp_path) / "list_attr_celeba.csv"
    file.write_text(file.read_text().replace("-1", "−1.0"), encoding="utf-8")
    assert by_split(read_data(tmp_path, DataOptions(**CELEBA))) == COUNTS
    assert read_data(tmp_path, DataOptions(**CELEBA, keep="Male=-1")).counts().tolist() == [[9], [3]]
    file.write_text(file.read_text("utf-8").replace("−1.0", "(1)"))
    assert problems(tmp_path, **CELEBA) == [
        "list_attr_celeba.csv, line 2: an attribute is '(1)'; expected 1, or -1 or 0"
    ]


def test_celeba_s_faults_have_their_lines(tmp_path):
    attributes, partitions = layouts.celeba(tmp_path) / "list_attr_celeba.txt", tmp_path / "list_eval_partition.txt"
    assert "say with --target" in problems(tmp_path)[0]
    assert problems(tmp_path, target="Blonde hair")[0].endswith("the nearest: Blond_Hair")
    attributes.write_text(attributes.read_text().replace("000002.jpg -1", "000002.jpg"))
    partitions.write_text(partitions.read_text().replace("000003.jpg 0\n", "") + "000004.jpg 2\n")
    assert problems(tmp_path, **CELEBA) == [
        "list_attr_celeba.txt, line 4: 3 values; expected 4",
        "list_eval_partition.txt, line 44: 000004.jpg is listed in two splits, train and test",
        "list_attr_celeba.txt, line 5: 000003.jpg has no line in list_eval_partition.txt",
    ]


@pytest.mark.parametrize("inside", [False, True], ids=["above the images' folder", "in it"])
def test_each_of_ubnet_s_lists_is_a_set(tmp_path, inside):
    root = layouts.ubnet_lists(tmp_path)
    (root / "train.txt").write_text("A title\npath;label\n" + (root / "train.txt").read_text().replace(",", ";"))
    if inside:
        root = tmp_path / "celebA-HQ"
        for file in tmp_path.glob("*.txt"):
            file.rename(root / file.name)
    table = read_data(root)
    assert table.bias_values is None and sizes(table.splits) == {"train": 24, "test": 20}
    assert {name: counts(split) for name, split in table.evaluation_sets.items()} == {
        "EB1": {(0, None): 5, (1, None): 6},
        "EB2": {(0, None): 3, (1, None): 6},
    }


def test_a_list_s_faults_have_their_lines(tmp_path):
    with (layouts.ubnet_lists(tmp_path) / "EB2_val.txt").open("a") as file:
        file.write("celebA-HQ/CelebA-HQ-img/1.jpg,0\na.jpg,0,1\n")
    assert [problem.partition(": ")[0] for problem in problems(tmp_path)] == [
        "EB2_val.txt, line 11",
        "train.txt, line 1",
    ]


@pytest.mark.parametrize("kaggle", [False, True])
def test_utkface_skips_and_counts_a_name_that_lacks_a_field(tmp_path, kaggle):
    for folder in ("UTKFace", "crop_part1") if kaggle else ("",):
        layouts.utkface(tmp_path / folder)
    table = read_data(tmp_path, DataOptions(**UTKFACE), unsplit="train")
    assert by_split(table) == {"train": ALL}
    assert len(table.notes) == 1 and table.notes[0].startswith("Left out 1 image with a field missing")


def test_one_of_several_percentages_must_be_chosen(tmp_path):
    shutil.copytree(layouts.bffhq(tmp_path) / "0.5pct", tmp_path / "5pct")
    assert "several training sets (0.5pct, 5pct)" in problems(tmp_path)[0]
    assert by_split(read_data(tmp_path / "5pct")) == COUNTS
    layouts.draw(tmp_path / "5pct/align/0/7.png", SAMPLE)
    assert problems(tmp_path / "5pct") == ["align/0/7.png: expected a name of the form ID_LABEL_BIAS.png"]


def test_imagenet9_has_three_bias_columns(tmp_path):
    table = read_data(layouts.imagenet9(tmp_path), unsplit="train")
    assert table.target_name == "category" and by_split(table) == {"train": ALL}
    assert table.bias_columns == {"cluster1": ("0", "1"), "cluster2": ("0", "1"), "cluster3": ("0", "1", "2")}
    split = table.splits["train"]
    assert split.all_biases[split.paths.index(str(tmp_path / "n00/n00_11.JPEG"))].tolist() == [1, 1, 2]
