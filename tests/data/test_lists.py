import pytest
from PIL import Image

from edgetta.data.sets import open_set
from edgetta.errors import EdgettaError

ROBOFLOW = (
    "filename, cat, dog, Unlabeled\r\na.png, 0, 1, 0\r\nb c.png, 1, 0, 0\r\nd.png, 1, 1, "
    "0\r\nd.png, 0, 0, 1\r\n"
)


@pytest.fixture
def folder(tmp_path):
    for shade, name in enumerate(["a.png", "b c.png", "d.png"]):
        Image.new("RGB", (4, 4), (shade, 0, 0)).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_classes.csv", ROBOFLOW),
        ("_classes.csv", "\ufeff" + ROBOFLOW.replace(", ", ";")),
        ("_classes.csv", "Our pets\n\ndog,cat,Filename,note\n1,0,a.png,seen\n0,1,b c.png,\n"),
        ("renamed.csv", ROBOFLOW),
        ("val.txt", "a.png 1\r\n\r\nb c.png 0 \r\n"),
        ("val.csv", "path,label,class_name\na.png,1,dog\nb c.png,0,cat\n"),
        ("val.csv", "image;class_name;target\na.png;dog;7\nb c.png;cat;3\n"),
    ],
)
def test_each_list_gives_the_same_set(folder, name, text):
    (folder / name).write_bytes(text.encode())
    found = open_set(folder / name).aligned(["cat", "dog"])
    assert (found.names, found.labels.tolist()) == (("a.png", "b c.png"), [1, 0])
    assert found.image(1)[0, 0, 0] == 1


def test_a_roboflow_folder_stands_for_its_list_and_says_what_it_leaves_out(folder, caplog):
    (folder / "_classes.csv").write_text(ROBOFLOW)
    assert (
        open_set(folder).classes == ("cat", "dog")
        and "no class or several: 'line 4', 'line 5'" in caplog.text
    )


def test_names_beside_numbers_may_differ_in_case(folder):
    (folder / "val.csv").write_text("path,label,class_name\na.png,0,dog\nd.png,0,Dog\n")
    assert open_set(folder / "val.csv").aligned(["cat", "dog"]).labels.tolist() == [1, 1]


def test_a_model_with_no_names_takes_the_numbers(folder):
    (folder / "val.csv").write_text("path,label,class_name\na.png,0,dog\nd.png,1,cat\n")
    assert open_set(folder / "val.csv").aligned(["0", "1"]).labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("val.txt", "a.png 1\nd.png\n", "line 2"),
        ("val.txt", "a.png 1\nd.png 2\n", "has label 2, but the model has 2 classes"),
        ("val.txt", "a.png 999999999\n", "over the limit"),
        ("_classes.csv", "filename, cat, dog\na.png, 1\n", "line 2"),
    ],
)
def test_a_wrong_line_is_named(folder, name, text, cause):
    (folder / name).write_text(text)
    with pytest.raises(EdgettaError, match=cause):
        open_set(folder / name).aligned(["cat", "dog"])
