"""Copies of an image under other names."""

import os
import shutil

import numpy as np
from PIL import Image

from longtail.data.copies import copy_groups, shared_images


def photograph(path, seed, size=(96, 64)):
    colours = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC).save(path, quality=90)
    return path


def as_array(*paths):
    return np.array([os.fsencode(path) for path in paths])


def test_a_test_image_is_shared_by_path_by_bytes_or_by_roboflows_name(tmp_path):
    names = ["a.bmp", "b.bmp", "c_jpg.rf.01ab.bmp", "c_jpg.rf.02cd.bmp", "d_jpg.rf.01ab.bmp"]
    a, b, c, augmented, other = (photograph(tmp_path / n, seed) for seed, n in enumerate(names))
    renamed = shutil.copy(b, tmp_path / "renamed.bmp")
    found = shared_images(as_array(a, b, c), as_array(other, a, renamed, augmented))
    assert found.tolist() == [False, True, True, True]


def test_pixels_show_a_copy_that_was_resized_and_saved_again(tmp_path):
    paths = as_array(
        photograph(tmp_path / "a.png", 0),
        photograph(tmp_path / "b.png", 1),
        photograph(tmp_path / "large.jpg", 0, (300, 200)),
    )
    assert len(set(copy_groups(paths))) == 3
    a, b, large = copy_groups(paths, compare_pixels=True)
    assert a == large != b
