"""Videos, YOLO labels, batches and stored thresholds, with a model that has learned nothing."""

import json
import os
import tracemalloc

import cv2
import hotcoco
import numpy as np
import pytest
import torch

from longtail import Detector
from longtail.cli import main
from longtail.data.datasets import load_dataset
from longtail.inference.video import VideoReader, write_video
from longtail.inference.yolo_labels import label_text
from longtail.outputs import Outputs
from longtail.structures.predictions import Predictions


@pytest.fixture(scope="module")
def images(shapes):
    return sorted(shapes.glob("images/val_*"))[:3]


@pytest.fixture(scope="module")
def checkpoint(smoke_run, images, tmp_path_factory):
    """Its thresholds let every detection of one class through, and none of the others."""
    content, detector = torch.load(smoke_run / "model_final.pth"), Detector.load(smoke_run)
    shown = detector(images[0], 0).pred_classes[-1]
    content["thresholds"] = {name: float(n != shown) for n, name in enumerate(detector.class_names)}
    path = tmp_path_factory.mktemp("thresholds") / "model.pth"
    torch.save(content, path)
    return str(path)


def write_clip(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), 5, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return str(path)


def test_the_stored_thresholds_are_the_default(checkpoint, images, tmp_path):
    detector = Detector.load(checkpoint)
    every, shown = detector(images[0], threshold=0), detector(images[0])
    wanted = every[every.pred_classes == detector.class_thresholds().argmin()]
    assert 0 < len(shown) < len(every) and shown.scores.equal(wanted.scores)

    content = torch.load(checkpoint)
    del content["thresholds"]
    torch.save(content, tmp_path / "none.pth")
    assert set(Detector.load(tmp_path / "none.pth").class_thresholds()) == {0.3}


def test_a_list_is_batched_by_shape_and_keeps_its_order(checkpoint, images, monkeypatch):
    detector, sizes = Detector.load(checkpoint), []
    wide = [cv2.imread(path) for path in images]
    inputs = [wide[0], wide[1].transpose(1, 0, 2), wide[2]]
    alone, detect = [detector(image, 0) for image in inputs], detector.model.detect
    monkeypatch.setattr(
        detector.model,
        "detect",
        lambda batch, *a: sizes.append(len(batch.sizes)) or detect(batch, *a),
    )
    for together, expected in zip(detector(inputs, 0), alone, strict=True):
        assert together.image_size == expected.image_size
        torch.testing.assert_close(together.scores, expected.scores, atol=1e-4, rtol=0)
    assert sizes == [2, 1] and detector([]) == []


def test_a_video_gives_a_drawn_video_and_each_frames_detections(
    checkpoint, images, tmp_path, capsys
):
    clip, out = write_clip(tmp_path / "clip.avi", list(map(cv2.imread, images))), tmp_path / "out"
    (tmp_path / "broken.mp4").write_text("not a video")
    with pytest.raises(SystemExit, match="1"):
        main(["predict", checkpoint, str(tmp_path / "broken.mp4"), clip, "--output", str(out)])
    assert "broken.mp4" in capsys.readouterr().err

    frames = list(map(json.loads, (out / "videos/clip.avi.jsonl").read_text().splitlines()))
    assert [(frame["frame"], frame["time"]) for frame in frames] == [(0, 0), (1, 0.2), (2, 0.4)]
    for frame, expected in zip(frames, Detector.load(checkpoint)(images), strict=True):
        scores = [detection["score"] for detection in frame["detections"]]
        assert scores == pytest.approx(expected.scores.tolist(), abs=1e-5)
    drawn = cv2.VideoCapture(str(out / "videos/clip.avi.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (3, 5)
    assert cv2.absdiff(drawn.read()[1], cv2.imread(images[0])).max() > 60


def test_a_longer_video_needs_no_more_memory(checkpoint, tmp_path):
    peaks, frame = [], np.full((480, 640, 3), 128, np.uint8)
    for length in (4, 12):
        clip = write_clip(tmp_path / f"{length}.avi", [frame] * length)
        options = ["--threshold", "1", "--set", "TEST.IMS_PER_BATCH", "1"]
        tracemalloc.start()
        main(["predict", checkpoint, clip, "--output", str(tmp_path / "out"), *options])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 4 * frame.nbytes


def test_a_mask_in_two_parts_becomes_one_polygon_of_the_same_area():
    mask = np.zeros((100, 200), np.uint8, order="F")
    mask[10:40, 10:60] = mask[60:90, 120:190] = 1
    zero, box = np.zeros(1, int), np.array([[10.0, 10, 180, 80]])
    found = Predictions(zero, zero + 3, box, zero, [hotcoco.mask.encode(mask)])
    assert label_text(found, (100, 200), False) == b"3 0.500000 0.500000 0.900000 0.800000\n"
    points = np.array(label_text(found, (100, 200), True).split()[1:], np.float32).reshape(-1, 2)
    assert cv2.contourArea(points) == pytest.approx(mask.mean(), rel=0.06)


def test_yolo_labels_read_back_as_the_detections(checkpoint, images, tmp_path):
    clip = write_clip(tmp_path / "clip.avi", [cv2.imread(images[1])])
    main(["predict", checkpoint, str(images[0]), clip, "--output", str(tmp_path), "--yolo"])
    dataset, detector = load_dataset(str(tmp_path / "yolo")), Detector.load(checkpoint)
    store = dataset.store
    assert [category.name for category in store.categories] == detector.class_names
    assert len(dataset) == 2 and len(store.boxes) > 0
    for image, path in enumerate(dataset.paths):
        expected = detector(images[b"clip.avi" in path])
        boxes = store.boxes[store.objects(image)]
        corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        np.testing.assert_allclose(corners, expected.pred_boxes.tensor, atol=0.01)
        assert store.category[store.objects(image)].tolist() == expected.pred_classes.tolist()


def test_a_video_whose_name_is_not_utf8_is_read_and_written(tmp_path):
    path = tmp_path / os.fsdecode(b"\xe9t\xe9.mp4")
    with write_video(Outputs(tmp_path, "test"), path, 25) as add_frame:
        add_frame(np.zeros((32, 48, 3), np.uint8))
    assert [frame.shape for _, frame in VideoReader(path)] == [(32, 48, 3)]
