"""`plan` refuses a [[test]] that holds a copy of a training image, or values in other units."""

import os

import numpy as np
import pytest
from helpers import make_smooth_image, write_images
from PIL import Image, ImageOps

TEST = '[[test]]\nname = "t"\ndata = "held-out"\n'


@pytest.mark.slow
def test_copies_in_a_test_set_are_refused_with_both_names(study):
    photos = write_images(study.directory / "photos")
    held_out = write_images(study.directory / "held-out", 2, first_seed=50)
    grid = study.write_grid(TEST, data="photos")
    study("plan", grid)
    os.link(photos / "003.png", held_out / "link.png")
    ImageOps.mirror(Image.open(photos / "007.png").resize((64, 64))).crop((2, 0, 64, 61)).save(held_out / "edit.jpg")
    for options in ([], [], ["--dry-run"]):  # the later ones find both sets in the cache
        message = study("plan", grid, *options, exit_code=2)
        assert "2 of 4 images" in message
        assert "link.png is a copy of 003.png" in message
        assert "edit.jpg is a copy of 007.png" in message
    assert "1 of 4 images" in study("plan", grid, "--set", "subject=.*", exit_code=2)


@pytest.mark.slow
def test_only_the_directory_named_test_may_be_a_test_set(study):
    for index, name in enumerate(("knee_train", "knee_val", "knee_test")):
        write_images(study.directory / "data" / name, 3, first_seed=10 * index)
    study("plan", study.write_grid(TEST.replace("held-out", "data/knee_test"), data="data"))
    grid = study.write_grid(TEST.replace("held-out", "data/knee_val"), data="data")
    assert "also in the training data" in study("plan", grid, exit_code=2)


@pytest.mark.slow
def test_plan_reports_a_conversion_or_asks_for_the_range_of_a_test(study):
    images = np.stack([make_smooth_image(seed, (16, 16)) for seed in (50, 51)])
    grid = study.write_grid(test := TEST.replace("held-out", "scans.npy"))
    np.save(study.directory / "scans.npy", images)
    assert "values of 0 to 1 are converted" in study("plan", grid)
    np.save(study.directory / "scans.npy", (4095 * images).astype(np.uint16))
    assert "but the training images span 0 to 255; set the test's own `peak`" in study("plan", grid, exit_code=2)
    assert "values of 0 to 4095 are converted" in study("plan", study.write_grid(f"{test}peak = 4095"))
