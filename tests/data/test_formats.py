import csv
import io
import json

import numpy as np
import pytest
from PIL import Image

from edgetta.data.formats import crops, pictures
from edgetta.data.formats.yolo import read_yolo
from edgetta.data.labels import folder_orders
from edgetta.data.sets import open_set
from edgetta.errors import EdgettaError

PICTURES = {
    name: np.random.default_rng(seed).integers(0, 256, (20, 40, 3), np.uint8)
    for seed, name in enumerate("ab")
}
BOXES = [("a", "nut", 4, 2, 12, 10), ("a", "bolt", 24, 10, 40, 20), ("b", "nut", 0, 5, 10, 15)]
NAMES = ["bolt", "nut"]


def save(root, *names):
    """Each name holds the picture of its stem's last letter."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PICTURES[(root / name).stem[-1]]).save(root / name, "PNG")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def as_csv(records):
    writer = csv.DictWriter(text := io.StringIO(), sorted(records[0]), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for record in records:
        writer.writerow(
            {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in record.items()}
        )
    return text.getvalue()


def named(data):
    return [data.classes[label] for label in data.labels]


def assert_is_the_boxes(data):
    assert (named(data), data.groups.tolist()) == (["nut", "bolt", "nut"], [0, 0, 1])
    assert data.groups_are_pictures
    assert data.boxes.tolist() == [list(box[2:]) for box in BOXES]
    for index, (name, _, left, top, right, bottom) in enumerate(BOXES):
        np.testing.assert_array_equal(data.image(index), PICTURES[name][top:bottom, left:right])
        assert data.files[index].is_absolute() and data.files[index].stem[-1] == name


def assert_is_the_pictures(data):
    assert (named(data), data.groups, data.boxes) == (["nut", "bolt"], None, None)
    np.testing.assert_array_equal([data.image(0), data.image(1)], list(PICTURES.values()))
    assert all(file.is_file() for file in data.files)


def lines(form, boxes=BOXES):
    """`form` for each box, with its numbers in every convention. Capitals are fractions."""
    for name, label, x, y, r, b in boxes:
        pixels = {"x": x, "r": r, "w": r - x, "cx": (x + r) / 2}
        pixels |= {"y": y, "b": b, "h": b - y, "cy": (y + b) / 2}
        shares = {k.upper(): v / (40 if k[-1] in "xrw" else 20) for k, v in pixels.items()}
        yield form.format(name=name, label=label, index=NAMES.index(label), **pixels, **shares)


def table(head, form):
    return "\n".join([head, *lines(form)]) + "\n"


CORNERS = table("path,label,xmin,ymin,xmax,ymax", "im/{name}.png,{label},{x},{y},{r},{b}")


@pytest.mark.parametrize(
    "text",
    [
        CORNERS,
        "\ufeff" + CORNERS.replace(",", ";").replace("\n", "\r\n").replace("/", "\\"),
        CORNERS.replace("im/", "C:\\Users\\me\\im\\"),
        CORNERS.replace("xmin,ymin,xmax,ymax", "Roi.X1,Roi.Y1,Roi.X2,Roi.Y2"),
        CORNERS.replace("xmin,ymin,xmax,ymax", "startX,startY,endX,endY"),
        CORNERS.replace("xmin,ymin,xmax,ymax", "xmin (px),ymin (px),xmax (px),ymax (px)"),
        table("path,label,bb_left,bb_top,bb_width,bb_height", "{name},{label},{x},{y},{w},{h}"),
        table("path,label,X,Y,BX,BY,Width,Height", "{name},{label},{cx},{cy},{x},{y},{w},{h}"),
        CORNERS.replace("\nim/", "\ndata/im/"),
        table(
            "filename,width,height,class,xmin,ymin,xmax,ymax",
            "{name}.png,40,20,{label},{x},{y},{r},{b}",
        ),
        table("ImageID,LabelName,XMin,XMax,YMin,YMax", "{name},{label},{X},{R},{Y},{B}"),
        table("path,label,x,y,width,height", "im/{name}.png,{label},{x},{y},{w},{h}"),
        table("path,label,cx,cy,w,h", "im/{name}.png,{label},{cx},{cy},{w},{h}"),
        table(
            "path;label;x_center;y_center;width;height", "{name};{label};{CX};{CY};{W};{H}"
        ).replace(".", ","),
        table(
            "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,width,height",
            "{label},{x},{y},{w},{h},{name}.png,40,20",
        ),
        table("path,label,bbox", 'im/{name}.png,{label},"[{x}, {y}, {w}, {h}]"'),
        table("path,label,bbox_xyxy", "im/{name}.png,{label},{x} {y} {r} {b}"),
    ],
)
def test_a_row_for_each_box(tmp_path, text, caplog):
    save(tmp_path, "im/a.png", "im/b.png")
    assert_is_the_boxes(open_set(write(tmp_path / "set.csv", text)))
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CORNERS.replace("ymax", "bottom"), "look like a box"),
        (CORNERS.replace("xmin,ymin,xmax,ymax", "links,oben,rechts,unten"), "look like a box"),
        ("path,label,bbox_0,bbox_1,bbox_2,bbox_3\nim/a.png,nut,4,2,12,10\n", "look like a box"),
        (CORNERS.replace("xmin,ymin,xmax,ymax", "x1,y1,x2,y2,x3,y3,x4,y4"), "look like a box"),
        (table("path,label,geometry", '{name},{label},"[({x}, {y}), ({r}, {b})]"'), "outline"),
        (table("path,label,wkt", '{name},{label},"POLYGON (({x} {y}, {r} {b}))"'), "outline"),
        (table("path,label,x1,y1,x2,y2", "{name},{label},{x},{y},{w},{h}"), "line 3: .* ends"),
        (table("path,label,x,y,w,h", "{name},{label},{CX},{CY},{W},{H}"), "corner or its centre"),
        (table("path,label,x,y,w,h", "{name},{label},{cx},{cy},{w},{h}"), "sticks out"),
        (table("path,label,bbox", "{name},{label},{x} {y} {r} {b}"), "could be two corners"),
        (table("path,label,boxes", "{name},{label},1 1 5 5 2 2 8 8"), "a row of its own"),
        (CORNERS.replace(",12,", ",nan,"), "line 2: .* not four numbers"),
        (CORNERS.replace(",12,", ",,"), "line 2: .* not four numbers"),
        (CORNERS.replace(",12,", ',"1,200",'), "thousands or decimals"),
    ],
)
def test_box_columns_are_never_dropped_or_guessed_at(tmp_path, text, cause):
    save(tmp_path, "im/a.png", "im/b.png")
    with pytest.raises(EdgettaError, match=cause):
        open_set(write(tmp_path / "set.csv", text))


def test_a_size_or_a_position_alone_is_not_a_box(tmp_path):
    save(tmp_path, "a.png", "b.png")
    for more in ("width,height", "x,y", "box,left"):
        text = f"path,label,{more}\na.png,nut,4,5\nb.png,bolt,6,7\n"
        assert_is_the_pictures(open_set(write(tmp_path / "set.csv", text)))


def test_boxes_that_cannot_be_cut_are_named_and_left_out(tmp_path, caplog):
    save(tmp_path, "im/a.png", "im/b.png")
    more = "im/b.png,nut,50,0,60,9\nim/b.png,nut,,,,\nim/gone.png,nut,1,1,5,5\n"
    assert_is_the_boxes(open_set(write(tmp_path / "set.csv", CORNERS + more)))
    for text in ("covers no pixel", "lack a box: 'line 6'", "gone.png"):
        assert text in caplog.text


def test_a_box_is_cut_from_the_upright_picture(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(PICTURES["a"])).save(tmp_path / "a.png", exif=exif)
    text = "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,{},nut,4,2,12,10\n"
    data = open_set(write(tmp_path / "set.csv", text.format("40,20")))
    np.testing.assert_array_equal(data.image(0), PICTURES["a"][2:10, 4:12])
    with pytest.raises(EdgettaError, match="is 40x20 when upright, but its box was drawn on 20x40"):
        open_set(write(tmp_path / "set.csv", text.format("20,40")))


@pytest.mark.parametrize(("room", "rereads"), [(1 << 20, 0), (0, 2)])
def test_a_picture_is_decoded_once_for_all_its_boxes(tmp_path, monkeypatch, room, rereads):
    decoded, decode = [], crops.decode_image
    monkeypatch.setattr(crops, "decode_image", lambda file: decoded.append(file) or decode(file))
    monkeypatch.setattr(crops, "_KEPT_BYTES", room)
    save(tmp_path, "a.png", "b.png")
    rows = "".join(f"{'ab'[at % 2]}.png,nut,{at},0,{at + 3},3\n" for at in range(12))
    data = open_set(write(tmp_path / "set.csv", "path,label,x1,y1,x2,y2\n" + rows))
    assert len(decoded) == 2
    data.image(0)[:] = 0
    np.testing.assert_array_equal(data.image(0), PICTURES["a"][:3, :3])
    np.testing.assert_array_equal(data.image(5), PICTURES["b"][:3, 5:8])
    assert len(decoded) == 2 + rereads


def coco(**changes):
    objects = [
        {"image_id": "ab".index(name) + 7, "category_id": NAMES.index(label) * 5 + 1}
        | {"bbox": [x, y, r - x, b - y], "iscrowd": 0}
        for name, label, x, y, r, b in BOXES
    ]
    return {
        "images": [
            {"id": at + 7, "file_name": f"{name}.png", "width": 40, "height": 20}
            for at, name in enumerate("ab")
        ],
        "categories": [{"id": at, "name": n} for at, n in [(0, "all"), (6, "nut"), (1, "bolt")]],
        "annotations": [objects[2], objects[0] | {"iscrowd": 1}, *objects[:2]],
    } | changes


def test_coco_finds_its_own_folder_of_pictures(tmp_path, caplog):
    save(tmp_path, "val2017/a.png", "val2017/b.png", "train2017/a.png")
    data = open_set(write(tmp_path / "annotations/instances_val2017.json", coco()))
    assert_is_the_boxes(data)
    assert data.classes == ("bolt", "nut") and data.files[0].parent.name == "val2017"
    assert "crowds or lack a box: 'annotations[1]'" in caplog.text
    with pytest.raises(EdgettaError, match=r"not classes.*instances_val2017\.json"):
        open_set(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("set.json", {"images": []}, "COCO.*categories"),
        ("set.json", coco(categories=[]), r"annotations\[0\]"),
        ("set.json", coco(images=coco()["images"] * 2), "same id"),
        ("set.json", "[" * 100_000, "as JSON"),
        ("set.json", [1], "item 1 is not an object"),
        ("set.json", [{"data": {}, "annotations": [3]}], "item 1 cannot be read as a Label Studio"),
        ("set.jsonl", '{"file_name": "a.png"}\n{', "line 2 is not JSON"),
        ("set.jsonl", '{"file_name": "a.png", "text": "a nut"}', "has no label"),
        ("set.jsonl", '{"file_name": "a.png", "labels": ["a", "b"]}', "several labels"),
        ("set.yaml", "names: [", "as YAML"),
        ("set.yaml", "names: {1: a}", "does not name its classes"),
        ("set.yaml", "names: [a]\nval: gone/images", "'gone/images', which cannot be found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(EdgettaError, match=cause):
        open_set(write(tmp_path / name, content))


def yolo(root, images, form="{index} {CX} {CY} {W} {H}"):
    for name in "ab":
        save(root, f"{images}/{name}.png")
        own = lines(form, [box for box in BOXES if box[0] == name])
        write(root / images.replace("images", "labels") / f"{name}.txt", "\r\n".join(own))


@pytest.mark.parametrize(
    ("images", "file", "text"),
    [
        ("images/val", "data.yaml", "path: ../gone\nval: images/val\nnames:\n  1: nut\n  0: bolt"),
        ("valid/images", "data.yaml", "\ufeffval: ../valid/images\r\nnames: ['bolt', 'nut']"),
        ("valid/images", "data.yaml", "val: D:\\me\\valid\\images\ntest:\nnames: [bolt, nut]"),
        ("images/val", "data.yaml", "val: val.txt\nnames: [bolt, nut]"),
        ("images", "classes.txt", "\ufeffbolt\r\nnut\r\n"),
        ("images", "labels/classes.txt", "bolt\nnut"),
        (".", "classes.txt", "bolt\nnut"),
    ],
)
def test_yolo(tmp_path, images, file, text):
    yolo(tmp_path, images)
    write(tmp_path / "val.txt", "./images/val/a.png\n./images/val/b.png\n")
    write(tmp_path / file, text)
    for source in tmp_path, tmp_path / file:
        assert_is_the_boxes(open_set(source, part="val"))


@pytest.mark.parametrize(
    ("more", "form"),
    [
        ("", "{index} {X} {Y} {R} {CY} {CX} {B}"),
        ("kpt_shape: [2, 2]", "{index} {CX} {CY} {W} {H} 0 0 1 1"),
    ],
)
def test_yolos_outlines_and_poses_give_their_boxes(tmp_path, more, form):
    yolo(tmp_path, "train/images", form)
    write(tmp_path / "data.yaml", f"train: train/images\nnames: [bolt, nut]\n{more}")
    assert_is_the_boxes(open_set(tmp_path / "train"))


@pytest.mark.parametrize("keypoints", ["0.7 0.62 0 0 0.66 0.55", "0.7 0.62 1 0 0 0", "0.7 0.62 2"])
def test_yolos_poses_are_not_taken_for_outlines(tmp_path, keypoints):
    yolo(tmp_path, "images", f"{{index}} 0.7 0.6 0.2 0.3 {keypoints}")
    write(tmp_path / "classes.txt", "bolt\nnut")
    with pytest.raises(EdgettaError, match="kpt_shape"):
        open_set(tmp_path)


def test_yolos_turned_boxes_are_not_taken_for_poses(tmp_path):
    random, rows = np.random.default_rng(0), []
    for angle in random.uniform(0, 2 * np.pi, 200):
        half, centre = random.uniform(0.02, 0.2, 2), random.uniform(0.3, 0.7, 2)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        corners = centre + (half * [(-1, -1), (1, -1), (1, 1), (-1, 1)]) @ turn
        rows.append(" ".join(map(str, [len(rows) % 2, *corners.flat])))
    save(tmp_path, "images/a.png")
    write(tmp_path / "labels/a.txt", "\n".join(rows))
    assert len(read_yolo(write(tmp_path / "classes.txt", "bolt\nnut"))) == 200


def test_yolos_names_stay_text_and_its_parts_apart(tmp_path):
    yolo(tmp_path, "images/train")
    save(tmp_path, "images/val/a.png")
    write(tmp_path / "labels/val/a.txt", "0 0.5 0.5 1 1")
    write(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [no, 007]")
    assert named(open_set(tmp_path, part="val")) == ["no"]
    assert named(open_set(tmp_path, part="train")) == ["007", "no", "007"]


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("{index} {cx} {cy} {w} {h}", "line 1: .* in fractions"),
        ("{index} {CX} {CY} {W} {H} 0.9", "line 1: .* in fractions"),
        ("{label} {CX} {CY} {W} {H}", "line 1: .* a class's index"),
        ("2 {CX} {CY} {W} {H}", "class 2 is not one of the 2"),
    ],
)
def test_a_wrong_yolo_line_is_named(tmp_path, form, cause):
    yolo(tmp_path, "images", form)
    with pytest.raises(EdgettaError, match="not classes"):
        open_set(tmp_path)
    write(tmp_path / "classes.txt", "bolt\nnut")
    with pytest.raises(EdgettaError, match=cause):
        open_set(tmp_path)


OBJECTS = [
    {"bbox": [[4, 2, 8, 8], [24, 10, 16, 10]], "categories": ["nut", "bolt"]},
    [{"bbox": [0.0, 5.0, 10.0, 10.0], "category": "nut"}],
]


@pytest.mark.parametrize(
    ("name", "text", "check"),
    [
        ("metadata.csv", "file_name,label\na.png,nut\nb.png,bolt", assert_is_the_pictures),
        (
            "metadata.jsonl",
            '{"file_name": "a.png", "label": "nut"}\r\n\r\n'
            '{"label": ["bolt"], "file_name": "b.png"}',
            assert_is_the_pictures,
        ),
        (
            "metadata.jsonl",
            "\n".join(
                json.dumps({"file_name": f"{name}.png", "objects": objects})
                for name, objects in zip("ab", OBJECTS, strict=True)
            ).replace("category", "categories"),
            assert_is_the_boxes,
        ),
        ("_annotations.csv", CORNERS.replace("im/", ""), assert_is_the_boxes),
        ("_annotations.coco.json", "\ufeff" + json.dumps(coco()), assert_is_the_boxes),
    ],
)
def test_a_folder_stands_for_its_table_and_may_be_one_split(tmp_path, name, text, check):
    save(tmp_path, "valid/a.png", "valid/b.png", "train/a.png")
    write(tmp_path / "train" / name, "not read")
    check(open_set(write(tmp_path / "valid" / name, text)))
    check(open_set(tmp_path / "valid", part="test"))
    check(open_set(tmp_path, part="val"))


def test_captions_beside_class_folders_are_not_labels(tmp_path):
    save(tmp_path, "bolt/a.png", "nut/b.png")
    write(tmp_path / "metadata.csv", "file_name,text\nbolt/a.png,a first class label\n")
    assert named(open_set(tmp_path)) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        "id,breed\na,nut\nb,bolt\n",
        "Round 2\n\nid_code;diagnosis\na;nut\nb;bolt\n",
        "image_id,variety,label\na.png,x,nut\nb.png,y,bolt\n",
        "id,image,label\n1,a,nut\n2,b,bolt\n",
    ],
)
def test_kaggles_ids_are_found_in_the_folder_of_their_split(tmp_path, text):
    save(tmp_path, "train_images/a.png", "train_images/b.png", "test_images/a.png")
    data = open_set(write(tmp_path / "train.csv", text))
    assert_is_the_pictures(data)
    assert data.files[0] == tmp_path / "train_images/a.png"
    with pytest.raises(EdgettaError, match=r"could be any of 'test_images/a\.png', 'train_images"):
        open_set(write(tmp_path / "labels.csv", text))
    with pytest.raises(EdgettaError, match=r"not classes.*train\.csv"):
        open_set(tmp_path)


def test_a_missing_picture_is_not_taken_from_another_split(tmp_path):
    save(tmp_path, "train/a.png", "test/b.png")
    assert open_set(write(tmp_path / "train.csv", "id,label\na,nut\nb,bolt")).unreadable == ("b",)
    for name in ("/data/val/a.png", "s3://bucket/val/a.png"):
        with pytest.raises(EdgettaError, match="None of the 1 images"):
            open_set(write(tmp_path / "set.csv", f"path,label\n{name},nut"))


def test_the_search_for_pictures_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "_MOST_ENTRIES", 2)
    save(tmp_path, "im/a.png", "im/b.png")
    with pytest.raises(EdgettaError, match="over 2 files"):
        open_set(write(tmp_path / "set.csv", "id,label\na,nut"))


def label_studio(path, tasks):
    """Its three exports of (image, results) tasks, with one annotation each."""
    full, flat = [], []
    for number, (image, results) in enumerate(tasks):
        kind = "choices" if "choices" in results[0] else "rectanglelabels"
        name = "choice" if kind == "choices" else "label"
        size = {} if kind == "choices" else {"original_width": 40, "original_height": 20}
        result = [{"from_name": name, "type": kind, "value": each} | size for each in results]
        skipped = {"was_cancelled": True, "result": result[:1] * 2}
        full.append({"data": {"image": image}, "annotations": [{"result": result}, skipped]})
        answer = [each | size for each in results] if size else results[0]
        answer = answer["choices"][0] if not size and len(answer["choices"]) == 1 else answer
        own = {"id": number, "annotator": 1, "annotation_id": number, "lead_time": 2.5}
        flat.append({"image": image, name: answer} | own)
    exports = {"full.json": full, "min.json": flat, "flat.csv": as_csv(flat)}
    return [write(path / name, content) for name, content in exports.items()]


@pytest.mark.parametrize(
    ("served", "on_disk"),
    [
        ("/data/upload/3/0a1b2c3d-my_{}.png", "photos/day 1/my {}.png"),
        ("/data/upload/3/0a1b2c3d-{}.png", "images/0a1b2c3d-{}.png"),
        ("/data/local-files/?d=line%202%5C{}.png", "line 2/{}.png"),
        ("https://bucket.example/line/{}.png?X-Amz-Expires=60", "copy/{}.png"),
    ],
)
def test_label_studios_choices_with_the_servers_paths(tmp_path, served, on_disk, caplog):
    save(tmp_path, *map(on_disk.format, "ab"))
    said = {"a": ["nut"], "b": ["bolt"], "c": NAMES}
    tasks = [(served.format(name), [{"choices": labels}]) for name, labels in said.items()]
    for export in label_studio(tmp_path, tasks):
        assert_is_the_pictures(open_set(export))
    assert caplog.text.count("1 task(s)") == 3


def test_label_studios_rectangles_are_percentages_and_may_be_turned(tmp_path):
    save(tmp_path, "a.png", "b.png")
    nut, bolt = ({"rectanglelabels": [name], "rotation": 0} for name in ("nut", "bolt"))
    first = [nut | {"x": 10, "y": 10, "width": 20, "height": 40}]
    first.append(bolt | {"x": 100, "y": 50, "width": 25, "height": 80, "rotation": 90})
    second = [nut | {"x": 0, "y": 25, "width": 25, "height": 50}]
    tasks = ("/data/upload/1/0a1b2c3d-a.png", first), ("/data/upload/1/ffff0000-b.png", second)
    for export in label_studio(tmp_path, tasks):
        assert_is_the_boxes(open_set(export))


def test_label_studios_doubts_are_not_settled_by_a_guess(tmp_path):
    save(tmp_path, "a.png", "b.png")
    said = [("a", "nut"), ("a", "nut"), ("b", "nut"), ("b", "bolt")]
    tasks = [(f"/data/upload/1/0a1b2c3d-{name}.png", [{"choices": [x]}]) for name, x in said]
    for export in label_studio(tmp_path, tasks):
        assert [file.name for file in open_set(export).files] == ["a.png"]
    tasks[1:] = [("/data/upload/1/ffff0000-a.png", [{"choices": ["bolt"]}])]
    for export in label_studio(tmp_path, tasks):
        with pytest.raises(EdgettaError, match=r"could both be 'a\.png'"):
            open_set(export)


@pytest.mark.parametrize(
    ("column", "train", "val"),
    [
        ("split", "train", "val"),
        ("Set", "TRAIN", "Validation"),
        ("use", "training", "valid"),
        ("is_valid", "False", "True"),
    ],
)
def test_a_column_names_the_split(tmp_path, column, train, val, caplog):
    save(tmp_path, "a.png", "b.png")
    sheet = write(tmp_path / "set.csv", f"path,label,{column}\na.png,nut,{train}\nb.png,bolt,{val}")
    caplog.set_level("INFO")
    assert open_set(sheet, part="val").classes == ("bolt",)
    assert "Taking the 'val' part" in caplog.text
    assert open_set(sheet, part="test", split="Training").names == ("a.png",)
    assert_is_the_pictures(open_set(sheet))
    with pytest.raises(EdgettaError, match=r"no 'test' part, only 'train', 'val'.*--split"):
        open_set(sheet, part="test")


def test_a_set_with_no_splits_is_taken_whole_unless_one_is_asked_for(tmp_path):
    save(tmp_path, "car/a.png", "train/b.png")
    sheet = write(tmp_path / "set.csv", "path,label,status\ncar/a.png,train,valid\ncar/a.png,test,")
    in_memory = list(PICTURES.values()), NAMES
    for source in tmp_path, sheet, in_memory, open_set(in_memory):
        assert len(open_set(source, part="val")) == 2
        with pytest.raises(EdgettaError, match=r"--split is 'val', but .* has no splits"):
            open_set(source, split="val")


def test_a_group_in_two_parts_and_a_row_in_none_are_named(tmp_path, caplog):
    save(tmp_path, "a.png", "b.png")
    text = (
        "path,label,group,split\na.png,nut,1,train\nb.png,nut,1,test\nc.png,nut,2,\nd.png,a,3,tst"
    )
    assert open_set(write(tmp_path / "set.csv", text), part="test").names == ("b.png",)
    assert "share a group" in caplog.text and "or test: 'c.png', 'd.png'" in caplog.text


def test_a_folder_of_splits(tmp_path):
    save(tmp_path, "Train/nut/a.png", "Train/bolt/b.png", "validation/nut/b.png", "runs/a.png")
    assert open_set(tmp_path, part="val").files == (tmp_path / "validation/nut/b.png",)
    assert named(open_set(tmp_path)) == ["bolt", "nut", "nut"]
    assert folder_orders(tmp_path)["timm"] == NAMES
    with pytest.raises(EdgettaError, match="--split"):
        open_set(tmp_path, part="test")


def test_a_yolo_picture_that_is_missing_is_not_said_to_have_no_box(tmp_path, caplog):
    save(tmp_path, "images/a.png")
    write(tmp_path / "labels/a.txt", "0 0.5 0.5 0.5 0.5")
    write(tmp_path / "train.txt", "data/images/a.png\ndata/images/b.png")
    assert len(open_set(write(tmp_path / "data.yaml", "train: train.txt\nnames: [nut]"))) == 1
    assert "cannot be found" in caplog.text and "no box" not in caplog.text
