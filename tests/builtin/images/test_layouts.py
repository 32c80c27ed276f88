"""Folders as people have them."""

import pytest
import torch
from PIL import Image

import gpurun
from gpurun_builtin.images import folder
from gpurun_builtin.images.options import ImageFolderOptions
from support import cli, experiment, run


def make(root, *folders, count=5, size=(4, 4)):
    for shade, name in enumerate(folders):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.new("RGB", size, (shade, number, 7)).save(root / name / f"{shade}{number}.png")
    return root


def crossed(tops, classes="cat dog"):
    return [f"{top}/{name}" for top in tops.split() for name in classes.split()]


@pytest.mark.parametrize(
    ("folders", "classes", "rows", "said"),
    [
        (crossed("seg_train seg_test"), "cat dog", (10, 0, 10), ""),
        (
            [*crossed("seg_train/seg_train seg_test/seg_test"), "seg_pred/seg_pred"],
            "cat dog",
            (10, 0, 10),
            "beside seg_train/: seg_pred/",
        ),
        (crossed("TrainSet ValidationImages testset"), "cat dog", (10, 10, 10), ""),
        (crossed("archive/pets/training_set archive/pets/test_set"), "cat dog", (10, 0, 10), ""),
        ([*crossed("train"), "test"], "cat dog", (10, 0, 0), "beside train/: test/"),
        ([*crossed("train"), "test1/test1"], "cat dog", (10, 0, 0), "beside train/: test1/"),
        (["cat", "dog", *crossed("test")], "cat dog", (10, 0, 10), ""),
        (["cat", "dog", "val/cat"], "cat dog", (10, 5, 0), ""),
        (["cat", "dog", "test"], "cat dog", (10, 0, 0), "Ignored test/"),
        (["cat", "dog", "Test Images"], "cat dog", (10, 0, 0), "Ignored Test Images/"),
        (["cat", "freight_train", "test_tube"], "cat freight_train test_tube", (15, 0, 0), ""),
        (["blurry", "invalid", "valid"], "blurry invalid valid", (15, 0, 0), ""),
        (["control", "test"], "control test", (10, 0, 0), ""),
        (crossed("train test", "bus train"), "bus train", (10, 0, 10), ""),
        (crossed("train", "bus train"), "bus train", (10, 0, 0), ""),
        (crossed("cat"), "cat dog", (10, 0, 0), ""),
        ([*crossed("Aug/Aug/train Aug/Aug/valid"), "test/test"], "cat dog", (10, 10, 0), "test/"),
        (["cat", "dog", *crossed("pets")], "cat dog", (10, 0, 0), "Ignored pets/"),
        (crossed("cat dog", "train test"), "cat dog", (20, 0, 0), "test, train within the classes"),
        (crossed("1 2 3", "1 2"), "1 2 3", (30, 0, 0), ""),
        (crossed("cat/dataset"), "cat dog", (10, 0, 0), ""),
        (["air/jet", "land/car", *crossed("land/train")], "air land", (20, 0, 0), ""),
        (crossed("a/training b/training", "day1"), "a b", (10, 0, 0), ""),
        (["0/1", "0/2", "1/a", "2/a"], "0 1 2", (20, 0, 0), ""),
        (["cat", "dog", *crossed("backup old")], "cat dog", (10, 0, 0), "Ignored backup/, old/"),
        (crossed("entrenar probar"), "entrenar probar", (20, 0, 0), "has the folders cat, dog"),
    ],
)
def test_splits_never_become_classes_in_silence(build, tmp_path, folders, classes, rows, said):
    data = build("image-folder", path=make(tmp_path / "set", *folders), test_fraction=0)
    assert data.classes == classes.split()
    assert tuple(len(s[0]) if s else 0 for s in (data.train, data.validation, data.test)) == rows
    assert f"classes: {', '.join(classes.split())}." in data.notes[0]
    assert said in " ".join(data.notes)
    earlier = {"state": data.state, "classes": data.classes, "restoring": True}
    options = ImageFolderOptions(path=tmp_path / "set", test_fraction=0)
    again = folder.build(options, gpurun.Context(seed=0, data_dir=tmp_path, **earlier))
    assert again.fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["seg_train", "seg_test"], r"at least two.*dataset\.labels"),
        (["train", "test"], r"at least two.*dataset\.labels"),
        (crossed("train_a train_b test"), "all look like the training images"),
        (crossed("fold1/train fold2/train fold1/test fold2/test"), "Make one of them the path"),
    ],
)
def test_layouts_that_are_refused(build, tmp_path, folders, cause):
    with pytest.raises(gpurun.InputError, match=cause):
        build("image-folder", path=make(tmp_path / "set", *folders))


def test_a_run_of_the_first_release_finds_its_rows_again(tmp_path):
    root = make(tmp_path / "set", *crossed("train test_set"))
    state = {"shape": [3, 4, 4], "image": True, "light_on_dark": False}
    context = gpurun.Context(seed=0, data_dir=tmp_path, state=state, restoring=True)
    data = folder.build(ImageFolderOptions(path=root), context)
    assert (len(data.train[0]), len(data.test[0])) == (8, 2)


def test_the_notes_on_a_missing_test_folder_and_on_shrinking(build, tmp_path):
    root = make(tmp_path / "set", *crossed("train val"), size=(300, 200))
    notes = " ".join(build("image-folder", path=root).notes)
    assert "2 of the 10 training images are set aside" in notes and "test_fraction = 0" in notes
    assert "shrunk to 64 x 64" in notes and "preprocess.normalize" in notes
    assert "shrunk" not in " ".join(build("image-folder", path=root, size=64).notes)


def test_crop_keeps_the_middle_even_of_a_thin_strip(build, read, tmp_path):
    root = make(tmp_path / "set", "a", "b")
    data = build("image-folder", path=root, size=[8, 6], fit="crop")
    for width in (30, 3_000_000):
        strip = Image.new("RGB", (width, 4), "red")
        strip.paste("blue", (width // 2 - 5, 0, width // 2 + 5, 4))
        strip.save(tmp_path / "strip.png")
        pixels = read("image-folder", data, tmp_path / "strip.png").inputs
        assert pixels.shape == (1, 3, 8, 6) and pixels.flatten(2).unique(dim=2).tolist() == [
            [[0], [0], [255]]
        ]


@pytest.mark.parametrize("max_memory_mb", [0, 100])
def test_all_broken_images_are_named_at_once(build, tmp_path, max_memory_mb):
    root = make(tmp_path / "set", "cat", "dog")
    (root / "cat/00.png").write_bytes(b"")
    (root / "dog/11.png").write_bytes((root / "dog/11.png").read_bytes()[:45])
    (root / "dog/gone.png").symlink_to(tmp_path / "nowhere.png")
    with pytest.raises(gpurun.InputError, match=r"(?s)^3 images.*00\.png.*11\.png.*gone\.png"):
        build("image-folder", path=root, max_memory_mb=max_memory_mb)


def test_predict_answers_for_the_sound_images(here):
    dataset = {"name": "image-folder", "path": make(here / "set", "cat", "dog")}
    run(experiment(dataset=dataset))
    (make(here, "new", count=1) / "new/bad.jpg").write_text("<html>")
    answered = cli("predict", "last", "new")
    assert "00.png" in answered.stdout and "bad.jpg" not in answered.stdout
    assert "bad.jpg is not a readable image" in answered.stderr
    assert "not a readable" in cli("predict", "last", "new/bad.jpg", status=2).stderr
    assert "does not exist" in cli("predict", "last", "new", "typo.png", status=2).stderr


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,y", "pics/{folder}/{stem}.png,{folder}"),
        ("My pictures\nlabel;id", "{folder};{stem}"),
        (",label", "{stem}.png,{folder}"),
        ("", "{stem}.PNG\t{folder}"),
        (",file,kind", r"{number},C:\old\pics\{folder}\{stem}.png,{folder} "),
    ],
)
def test_a_table_gives_what_the_folders_would(build, tmp_path, header, row):
    root = make(tmp_path / "pics", "cat", "dog")
    lines = [
        row.format(folder=file.parent.name, stem=file.stem, number=number)
        for number, file in enumerate(sorted(root.glob("*/*"), reverse=True))
    ]
    (table := tmp_path / "labels.csv").write_text("\n".join([header, *lines]))
    by_table, by_folders = (build("image-folder", path=root, **o) for o in ({"labels": table}, {}))
    assert (by_table.classes, by_table.fingerprint) == (["cat", "dog"], by_folders.fingerprint)
    assert torch.equal(by_table.train[0], by_folders.train[0])


def test_a_tables_images_keep_their_split_folders(build, tmp_path):
    root = make(tmp_path / "pics", "all/train", "all/test_public", "unlisted", count=2)
    (table := tmp_path / "labels.csv").write_text("f,y\n10,1.0\n11,0\n00,0\n01,1\n20,\n")
    data = build("image-folder", path=root, labels=table)
    assert data.classes == ["0", "1"] and "Ignored 2 images" in " ".join(data.notes)
    assert data.test[0][:, :2, 0, 0].tolist() == [[1, 1], [1, 0]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("f,y\n00.png,a\n01.png,b\n77.png,a\n88.png,b", r"2 images.*77\.png.*line 4.*88\.png"),
        ("f,y\n00.png,a\n01.png,b\n00.png,b", "line 4.*'b' here, and 'a'"),
        ("f,y\n00.png,a\nsame.png,b", r"could be x/same\.png, y/same\.png"),
        ("f,y\nx/00.png,a\nz/01.png,b", r"1 image.*z/01\.png"),
        ("f,y,z\n00.png,a,1\n01.png,b,2", r"dataset\.target.*has y, z"),
        ("f,g,y\n00.png,10.png,a\n01.png,11.png,b", r"f, g .*dataset\.file_column"),
        ("f,y\n7,a\n.,b", r"no column.*has '7', 'a'.*like y/same\.png"),
        ("n,id,y\n10,01,a\n11,02,b\n12,99,b", r"n, id .*dataset\.file_column"),
        (",id,y\n10,01,a\n11,02,b\n12,99,b", "1 image.*'99'"),
        ("f,y\n00.png,a\n01.png,a", "1 different label"),
    ],
)
def test_errors_in_the_table(build, tmp_path, text, cause):
    root = make(tmp_path / "pics", "x", "y")
    for name in "xy":
        Image.new("RGB", (4, 4)).save(root / name / "same.png")
    (table := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(gpurun.InputError, match=cause):
        build("image-folder", path=root, labels=table)


def test_a_table_of_image_names_points_to_labels(build, tmp_path):
    (table := tmp_path / "t.csv").write_text("image,y\na.jpg,1\nb.jpg,0\nc.jpg,1\nd.jpg,0\n")
    with pytest.raises(gpurun.InputError, match=r'"image-folder" with dataset\.labels'):
        build("csv", path=table, target="y")
