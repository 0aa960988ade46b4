"""Adding classes to a trained model."""

import shlex
import shutil

import pytest
import torch
from helpers import CLASSES, read_json, run_decoupled, write_json

from longtail import Detector
from longtail.cli import main
from longtail.errors import UserError
from longtail.inference.adding import thresholds_for

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def data(decoupled_run):
    return decoupled_run.parent / "data"


@pytest.fixture
def photos(data, tmp_path):
    """Makes a folder with the photos of some classes, given by their names there."""

    def folder(name, classes):
        for new, own in classes.items():
            shutil.copytree(data / "object_centric" / own, tmp_path / name / new)
        return tmp_path / name

    return folder


def box_scores(checkpoint, data, folder):
    run_decoupled(data, folder, {"MODEL.WEIGHTS": checkpoint}, "--eval-only")
    return next(iter(read_json(folder / "results.json").values()))["bbox"]


def test_photos_add_a_class_and_the_result_is_an_ordinary_checkpoint(
    decoupled_run, data, photos, tmp_path
):
    alone = shutil.copy(decoupled_run / "model_final.pth", tmp_path / "alone.pth")
    stars, added = photos("stars", {"blue star": "blue star"}), tmp_path / "added"
    main(["add-classes", str(alone), "--object-centric", str(stars), "--output", str(added)])
    before, after = Detector.load(alone), Detector.load(added)
    assert after.class_names == [*before.class_names, "blue star"]
    assert after.thresholds == before.thresholds | {"blue star": after.thresholds["blue star"]}
    old, new = box_scores(alone, data, tmp_path / "old"), box_scores(added, data, tmp_path / "new")
    assert new["AP-blue star"] > 10
    assert sum(new[f"AP-{name}"] - old[f"AP-{name}"] for name in before.class_names) > -11
    assert after(data / "images/val_00003.jpg").has("pred_masks")
    with pytest.raises(SystemExit):  # it would replace its own input
        main(["add-classes", str(added), "--object-centric", str(stars), "--output", str(added)])


def test_one_at_a_time_is_the_same_as_together(decoupled_run, data, photos, tmp_path):
    detector = Detector.load(decoupled_run)
    stars, discs = photos("a", {"blue star": "blue star"}), photos("b", {"Red_Disc": "red disc"})
    together = detector.add_classes([stars, discs])
    apart = Detector.load(detector.add_classes(discs).save(tmp_path / "first")).add_classes(stars)
    assert apart.class_names == together.class_names == [*detector.class_names, "blue star"]
    first, second = (each(data / "images/val_00002.jpg", 0.05) for each in (together, apart))
    assert first.pred_classes.equal(second.pred_classes)
    torch.testing.assert_close(first.scores, second.scores, atol=0.01, rtol=0)
    counts = [each.model.classifier.object_counts[0] for each in (detector, together)]
    assert counts[1] == counts[0] + 6


def test_unlabelled_objects_in_annotated_images_are_not_background(decoupled_run, data, tmp_path):
    file = read_json(data / "val.json")
    file["annotations"] = [
        own | {"category_id": 1} for own in file["annotations"] if own["category_id"] == 12
    ]
    file["categories"] = [{"id": 1, "name": "blue star"}, {"id": 2, "name": "unused"}]
    before = Detector.load(decoupled_run)
    after = before.add_classes((), write_json(tmp_path / "few.json", file), data / "images")
    assert after.class_names[11:] == ["blue star"] and after.classes.ids[11] == 12
    assert after.classes.instance_counts[11] == len(file["annotations"])
    kept, labels = (each.model.classifier.example_labels for each in (before, after))
    assert labels[: len(kept)].equal(kept) and set(labels[len(kept) :].tolist()) == {11}


def test_it_names_stray_examples_and_classes_that_are_one(decoupled_run, data, photos, capsys):
    folder = photos("new", {"blue star": "blue star", "tomato": "red disc"})
    shutil.copy(data / "object_centric/green square/0.jpg", folder / "blue star/stray.jpg")
    Detector.load(decoupled_run).add_classes(folder)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert any("red disc and tomato cannot be told apart" in line for line in warnings)
    assert any("more like green square" in line and "stray.jpg" in line for line in warnings)


def test_a_new_threshold_rises_with_the_first_few_examples():
    known = {"a": 0.5, "b": 0.5, "c": 0.4, "d": 0.2, "e": 0.3}
    first = thresholds_for(CLASSES, known, [9] * 5, [20, 9, 9, 9, 9, 1])
    assert first == known | {"f": 0.03}
    assert thresholds_for(CLASSES, first, [9] * 5 + [1], [9] * 5 + [30]) == known | {"f": 0.15}


def test_bad_input_is_named(decoupled_run, tmp_path):
    detector = Detector.load(decoupled_run)
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/0.jpg").write_text("not an image")
    for folders, message in (
        ((), "Give object-centric images"),
        (tmp_path / "absent", "absent does not exist"),
        (tmp_path / "cat", "one folder of images for each class"),
        (tmp_path, "image of cat can be read"),
    ):
        with pytest.raises(UserError, match=message):
            detector.add_classes(folders)


def test_an_rcnn_is_refused_with_a_command_that_works(smoke_run, shapes, tmp_path, capsys):
    with pytest.raises(UserError, match="cannot take classes") as refusal:
        Detector.load(smoke_run).add_classes(shapes / "object_centric")
    command = shlex.split(str(refusal.value).splitlines()[-1].replace("DATASET", str(shapes)))
    main([*command[1:], "OUTPUT_DIR", str(tmp_path), "STAGES", "{}", "SOLVER.MAX_ITER", "1"])
    assert "Training on cpu" in capsys.readouterr().err
    assert Detector.load(tmp_path).class_names == Detector.load(smoke_run).class_names


def test_pseudo_labels_are_made_again_when_only_the_classifier_has_changed(
    decoupled_run, photos, tmp_path
):
    discs, labels = photos("discs", {"red disc": "red disc"}), tmp_path / "labels.json"
    taught, jobs = Detector.load(decoupled_run).add_classes(discs).save(tmp_path / "taught"), []
    for checkpoint in (decoupled_run, taught):
        options = ["--output", labels, "PSEUDO_LABELS.THRESHOLD", 0.01]
        main(list(map(str, ["pseudo-label", checkpoint, discs, *options])))
        jobs.append(read_json(labels)["info"]["job"])
    assert jobs[0] != jobs[1] and read_json(labels)["annotations"]
