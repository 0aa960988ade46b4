"""AP against the lvis package and pycocotools, and against cases worked out by hand."""

import copy
import json

import numpy as np
import pytest
from helpers import CLASSES, write_json
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from longtail.cli import main
from longtail.data.cache import load_store
from longtail.errors import UserError
from longtail.evaluation import matching
from longtail.evaluation import protocol as protocols
from longtail.evaluation.errors import Verdict, classify_errors
from longtail.evaluation.matching import build_task
from longtail.evaluation.outcomes import Outcomes
from longtail.evaluation.protocol import ClassFloors, Protocol
from longtail.evaluation.results import read_results
from longtail.evaluation.scoring import HEADLINE, Scorer

SIDE = 200


def rle(box, height=SIDE, width=SIDE, hole=0):
    x, y, w, h = np.rint(box).astype(int).clip(0)
    mask = np.zeros((height, width), np.uint8, order="F")
    mask[y : y + h, x : x + w] = 1
    if hole:
        mask[y + hole : y + h - hole, x + hole : x + w - hole] = 0
    encoded = coco_mask.encode(mask)
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def random_truth(federated, rng):
    categories = [
        {"id": 2 * n + 3, "name": f"class {n}", "frequency": "rcf"[n % 3]} for n in range(7)
    ]
    ids, images, annotations = [c["id"] for c in categories], [], []
    for image_id in (rng.permutation(14) * 3 + 1).tolist():
        images.append({"id": image_id, "file_name": "", "height": SIDE, "width": SIDE})
        present = rng.choice(ids[:-1], rng.integers(0, 9)).tolist()
        for category in present:
            w, h = rng.choice([8, 40, 130]) * rng.uniform(0.7, 1.3, 2)
            x, y = rng.uniform(0, SIDE - np.array([w, h]))
            crowd = not federated and rng.random() < 0.15
            polygon = [np.round([x, y, x + w, y, x + w, y + h, x + 0.2 * w, y + h], 1).tolist()]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category,
                    "bbox": [x, y, w, h],
                    "area": 0.9 * w * h,
                    "iscrowd": int(crowd),
                    "segmentation": rle([x, y, w, h]) if crowd else polygon,
                }
            )
        if federated:
            images[-1]["neg_category_ids"] = [
                i for i in ids if i not in present and rng.random() < 0.5
            ]
            images[-1]["not_exhaustive_category_ids"] = [
                i for i in set(present) if rng.random() < 0.3
            ]
    return {"info": {}, "images": images, "categories": categories, "annotations": annotations}


def random_results(truth, rng):
    """Near the objects and elsewhere, with tied scores, empty shapes, and more than the cap."""
    results, ids = [], [c["id"] for c in truth["categories"]]
    for number, image in enumerate(truth["images"]):
        own = [a for a in truth["annotations"] if a["image_id"] == image["id"]]
        for _ in range(420 if number < 2 else 30):
            box, category = rng.uniform(0, 120, 4), int(rng.choice(ids[:2] if number < 2 else ids))
            if own and rng.random() < 0.6:
                near = own[rng.integers(len(own))]
                box = near["bbox"] + rng.normal(0, 0.06, 4) * np.tile(near["bbox"][2:], 2)
                category = near["category_id"] if rng.random() < 0.8 else category
            box[2] *= rng.random() > 0.03
            mask = rle(
                box * [1, 1, rng.choice([0, 0.8, 1], p=[0.03, 0.3, 0.67]), 1],
                image["height"],
                image["width"],
            )
            results.append(
                {
                    "image_id": image["id"],
                    "category_id": category,
                    "bbox": box.tolist(),
                    "score": round(rng.random(), 2),
                    "segmentation": mask,
                }
            )
    return results


def score(tmp_path, truth, results, **options):
    store = load_store(write_json(tmp_path / "truth.json", truth))
    found = read_results(write_json(tmp_path / "results.json", results), store)
    return Scorer(store, Protocol.of(store), **options)(found)


def for_reference(results, kind):
    """The references take a mask's area from its box, if it has one."""
    return [
        {k: v for k, v in copy.deepcopy(r).items() if k != "bbox" or kind == "bbox"}
        for r in results
    ]


def assert_equal_to_reference(ours, summaries, precision, categories):
    for key, value in zip(HEADLINE, summaries, strict=False):
        assert ours[key] == (None if value < 0 else pytest.approx(100 * value, abs=1e-6)), key
    for category, values in zip(categories, np.moveaxis(precision, 2, 0), strict=True):
        expected = None if values.min() < 0 else pytest.approx(100 * values.mean(), abs=1e-6)
        assert ours[f"AP-{category['name']}"] == expected


def assert_equal_to_lvis(tmp_path, truth, results, monkeypatch):
    monkeypatch.setattr(np, "float", float, raising=False)
    from lvis import LVIS, LVISEval, LVISResults

    ours = score(tmp_path, truth, results)
    for kind in ("bbox", "segm"):
        reference = LVIS(str(tmp_path / "truth.json"))
        evaluator = LVISEval(reference, LVISResults(reference, for_reference(results, kind)), kind)
        evaluator.run()
        summaries = [evaluator.results[key] for key in HEADLINE]
        categories = sorted(truth["categories"], key=lambda c: c["id"])
        assert ours[kind]["AP"] > 1
        assert_equal_to_reference(
            ours[kind], summaries, evaluator.eval["precision"][..., 0], categories
        )


@pytest.mark.parametrize("seed", range(3))
def test_lvis_ap_equals_the_lvis_packages(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(matching, "_DETECTIONS_AT_ONCE", 100**seed)
    rng = np.random.default_rng(seed)
    truth = random_truth(True, rng)
    assert_equal_to_lvis(tmp_path, truth, random_results(truth, rng), monkeypatch)


def test_lvis_ap_on_real_annotations(lvis100, tmp_path, monkeypatch):
    truth = json.loads((lvis100 / "lvis_val_100.json").read_text())
    assert_equal_to_lvis(
        tmp_path, truth, random_results(truth, np.random.default_rng(0)), monkeypatch
    )


@pytest.mark.parametrize("seed", range(3))
def test_coco_ap_equals_pycocotools(seed, tmp_path):
    rng = np.random.default_rng(seed)
    truth = random_truth(False, rng)
    results = random_results(truth, rng)
    ours = score(tmp_path, truth, results)
    for kind in ("bbox", "segm"):
        reference = COCO(tmp_path / "truth.json")
        evaluator = COCOeval(reference, reference.loadRes(for_reference(results, kind)), kind)
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
        precision = evaluator.eval["precision"][..., 0, -1]
        assert_equal_to_reference(ours[kind], evaluator.stats[:6], precision, truth["categories"])


def case(objects, detections, images=2, **image_fields):
    """Objects are (image, class, box, fields); detections have a score after the box."""
    truth = {
        "images": [{"id": n, "height": SIDE, "width": SIDE, **image_fields} for n in range(images)],
        "categories": [
            {"id": n, "name": name, "frequency": "fr"[n]} for n, name in enumerate("af")
        ],
        "annotations": [
            {"id": 0, "image_id": i, "category_id": c, "bbox": box, "segmentation": rle(box)}
            | dict(*fields)
            for i, c, box, *fields in objects
        ],
    }
    return truth, [
        {"image_id": i, "category_id": c, "bbox": box, "score": s, "segmentation": rle(box)}
        | dict(*fields)
        for i, c, box, s, *fields in detections
    ]


A, B, FAR = [10, 10, 100, 100], [120, 120, 40, 40], [0, 150, 20, 20]


def test_empty_negative_lists_do_not_hide_false_positives(tmp_path):
    files = case(
        [(0, 0, A)],
        [(1, 0, A, 0.9), (0, 0, A, 0.8)],
        neg_category_ids=[],
        not_exhaustive_category_ids=[],
    )
    assert score(tmp_path, *files)["bbox"]["AP"] == pytest.approx(50)


def test_ids_of_zero_repeated_ids_and_zero_areas_score_as_clean_ones(tmp_path):
    files = case([(0, 0, A, {"area": 0}), (0, 0, B)], [(0, 0, A, 0.9), (0, 0, B, 0.8)])
    scores = score(tmp_path, *files)
    assert (scores["bbox"]["AP"], scores["segm"]["APl"]) == pytest.approx((100, 100))
    assert scores["bbox"]["APr"] is scores["bbox"]["APs"] is None


def test_crowds_are_honoured_under_federated_rules(tmp_path):
    files = case(
        [(0, 0, B), (0, 0, A, {"iscrowd": 1})],
        [(0, 0, [20, 20, 9, 9], 0.9), (0, 0, B, 0.8)],
        neg_category_ids=[1],
    )
    assert score(tmp_path, *files)["bbox"]["AP"] == pytest.approx(100)


def test_an_object_with_no_mask_is_not_a_missed_mask(tmp_path):
    scores = score(tmp_path, *case([(0, 0, A), (0, 0, B, {"segmentation": []})], [(0, 0, A, 0.9)]))
    assert scores["segm"]["AP"] == pytest.approx(100) and scores["bbox"]["AP"] < 51


def test_no_detections_score_zero(tmp_path):
    scores = score(tmp_path, *case([(0, 0, A)], []), extras=("fixed", "pool", "boundary"))
    assert scores["bbox"]["AP"] == scores["segm"]["AP_boundary"] == scores["bbox"]["AP_pool"] == 0


def test_ap_fixed_keeps_what_the_cap_on_an_image_drops(tmp_path, monkeypatch):
    detections = [(0, 0, A, 0.9), *[(0, 0, FAR, 0.5)] * 300, (0, 1, FAR, 0.2), (0, 1, B, 0.1)]
    files = case([(0, 0, A), (0, 1, B)], detections, neg_category_ids=[0])
    scores = score(tmp_path, *files, extras=["fixed"])["bbox"]
    assert (scores["APr"], scores["APr_fixed"], scores["AP_fixed"]) == pytest.approx((0, 50, 75))
    monkeypatch.setattr(protocols, "DETECTIONS_A_CLASS", 1)
    assert score(tmp_path, *files, extras=["fixed"])["bbox"]["APr_fixed"] == 0


def test_ap_pool_ranks_all_classes_together(tmp_path):
    # Each class alone is perfect. Pooled, the order is right, wrong, right: a precision of 1 up to
    # a recall of 0.5, which is 51 of the 101 points, and 2/3 after it. The wrong one lies on an
    # object of the other class.
    files = case([(0, 0, A), (0, 1, B)], [(0, 0, A, 0.9), (0, 0, B, 0.8), (0, 1, B, 0.1)])
    scores = score(tmp_path, *files, extras=["pool"])["bbox"]
    assert scores["AP"] == scores["APr_pool"] == pytest.approx(100)
    assert scores["AP_pool"] == pytest.approx(100 * (51 + 50 * 2 / 3) / 101)


@pytest.mark.parametrize("fields", [{}, {"neg_category_ids": [1]}], ids=["coco", "lvis"])
def test_boundary_ap_of_a_shifted_square(fields, tmp_path):
    # The band is round(0.02 × 283) = 6 wide, and has 100² − 88² = 2,256 pixels. Shifted by 2, two
    # bands share 2 × 6 × 98 + 2 × 4 × 88 = 1,880: an IoU of 0.714, which passes five thresholds.
    # The masks' IoU is 0.96, which passes all ten.
    files = case([(0, 0, A)], [(0, 0, [12, 10, 100, 100], 0.9)], **fields)
    scores = score(tmp_path, *files, extras=["boundary"])["segm"]
    assert (scores["AP"], scores["AP_boundary"]) == pytest.approx((100, 50))


def test_boundary_ap_equals_faster_coco_evals_own(tmp_path):
    from faster_coco_eval import COCO, COCOeval_faster

    rng = np.random.default_rng(0)
    truth = random_truth(False, rng)
    results = random_results(truth, rng)
    ours = score(tmp_path, truth, results, extras=["boundary"])["segm"]
    reference = COCO(str(tmp_path / "truth.json"))
    found = reference.loadRes(for_reference(results, "segm"))
    evaluator = COCOeval_faster(reference, found, "boundary")
    evaluator.run()
    assert 0 < ours["AP_boundary"] == pytest.approx(100 * evaluator.stats[0], abs=1e-6)


def test_count_bins_follow_the_training_instances(tmp_path):
    files = case([(0, 0, A), (0, 1, B)], [(0, 0, A, 0.9)])
    scores = score(tmp_path, *files, trained_on=CLASSES, count_bins=(20, 400, 8000))["bbox"]
    assert [scores[f"AP{n}"] for n in (1, 2, 3, 4)] == [0, None, None, pytest.approx(100)]


def test_class_floors_are_each_classes_nth_best(monkeypatch):
    monkeypatch.setattr(protocols, "DETECTIONS_A_CLASS", 5)
    rng, floors = np.random.default_rng(0), ClassFloors(3)
    classes, scores = rng.integers(0, 2, 100), rng.random(100, np.float32)
    for rows in np.split(np.arange(100), 10):
        floors.add(classes[rows], scores[rows])
    floors.scores()
    expected = [np.sort(scores[classes == label])[-5] for label in (0, 1)]
    assert floors.floors.tolist() == pytest.approx([*expected, 1e-7])


def outcomes_of(tmp_path, truth, results):
    store = load_store(write_json(tmp_path / "truth.json", truth))
    found, protocol = (
        read_results(write_json(tmp_path / "results.json", results), store),
        Protocol.of(store),
    )
    task = build_task(store, found, protocol.select(store, found), "bbox", protocol.federated)
    return store, found, task, Outcomes.of(task)


@pytest.mark.parametrize("federated", [False, True])
def test_weighted_ap_equals_that_of_repeated_images(federated, tmp_path):
    rng = np.random.default_rng(0)
    truth = random_truth(federated, rng)
    results = [r | {"score": rng.random()} for r in random_results(truth, rng)]
    outcomes, weights = outcomes_of(tmp_path, truth, results)[-1], rng.integers(0, 3, 14)
    copies = dict(
        zip(sorted(image["id"] for image in truth["images"]), weights.tolist(), strict=True)
    )

    def repeated(records, key):
        return [r | {key: r[key] * 10 + n} for r in records for n in range(copies[r[key]])]

    truth |= {
        "images": repeated(truth["images"], "id"),
        "annotations": repeated(truth["annotations"], "image_id"),
    }
    expected = score(tmp_path, truth, repeated(results, "image_id"))["bbox"]["AP"]
    assert 100 * np.nanmean(outcomes.by_threshold(weights)) == pytest.approx(expected, abs=1e-6)


def test_errors_are_told_apart(tmp_path):
    objects = [(n, 0, A) for n in range(5)] + [(0, 1, B)]
    detections = [
        (0, 0, A, 0.9),
        (0, 0, A, 0.8),
        (1, 0, [10, 10, 40, 100], 0.7),
        (3, 0, FAR, 0.6),
        (0, 0, B, 0.5),
    ]
    errors = classify_errors(*outcomes_of(tmp_path, *case(objects, detections, images=5)))
    names = [[str(Verdict(v)) for v in part] for part in (errors.objects, errors.detections)]
    assert names[0] == ["correct", "wrong class", "loose box", "missed", "missed", "missed"]
    assert names[1] == ["correct", "duplicate", "loose box", "background", "wrong class"]


def test_the_command_prints_the_protocol_or_json(tmp_path, capsys):
    paths = [
        str(write_json(tmp_path / n, c))
        for n, c in zip(("t.json", "r.json"), case([(0, 0, A)], [(0, 0, A, 1)]), strict=True)
    ]
    main(["score", *paths])
    text = capsys.readouterr().out
    assert "COCO protocol" in text and "100 detections" in text and "n/a" in text
    main(["score", *paths, "--json"])
    assert json.loads(capsys.readouterr().out)["segm"]["AP-a"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image_id": 9}, "no image_id 9"),
        ({"category_id": 9}, "no category_id 9"),
        ({"score": None}, "score"),
        ({"segmentation": rle(A, 150, 150)}, "its size is"),
        ({"bbox": [1, 2]}, "bbox"),
    ],
)
def test_bad_results_are_named(fields, message, tmp_path):
    with pytest.raises(UserError, match=f"results.json.*{message}"):
        score(tmp_path, *case([(0, 0, A)], [(0, 0, A, 1, fields)]))
