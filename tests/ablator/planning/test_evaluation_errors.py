"""Invalid `[[test]]` sections, and invalid references to them, are rejected by `plan`."""

import numpy as np
import pytest
from helpers import make_smooth_image, write_images
from PIL import Image

IMAGE_TEST = '[[test]]\nname = "set"\ndata = "set/"\n'


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ('[[test]]\nname = "t"\nsteps = 3', "steps is fixed by training"),
        ('[[test]]\ndata = "set"', "each needs a name"),
        ('[[test]]\nname = "t"\ndata = "nowhere"', "test t: no such"),
        ('[[test]]\nname = "t"\ndata = "photos/inner"', "also in the training data"),
        ('[[test]]\nname = "t"\nmatrix = "A.npy"', "size = 8 contradicts A.npy"),
        ('[[test]]\nname = "noisy"\n[[table]]\nnumber = 1\ntest = "nosy"', 'did you mean "noisy"'),
        ('[[test]]\nname = "t"\n[[table]]\nnumber = 1\ntest = "t"\nrows = "image"', "no `data` of whole ones"),
        ('[[table]]\nnumber = 1\nrows = "image"', "needs a `test`"),
        (
            f'{IMAGE_TEST}[[figure]]\nnumber = 1\nkind = "images"\ntest = "set"\nimage = "bot_1"',
            'did you mean "boat_1"',
        ),
        (f'{IMAGE_TEST}[[figure]]\nnumber = 1\nkind = "images"\ntest = "set"\nzoom = [0, 20, 5]', "within the 21×43"),
        (f'{IMAGE_TEST}[[figure]]\nnumber = 1\nkind = "history"\ntest = "set"', "no meaning for kind history"),
    ],
)
def test_plan_rejects_invalid_test(study, extra, message):
    (study.directory / "set").mkdir()
    for seed, (name, shape) in enumerate({"bird": (21, 43), "boat_1": (32, 32)}.items(), start=50):
        Image.fromarray((255 * make_smooth_image(seed, shape)).astype(np.uint8)).save(f"set/{name}.png")
    write_images(study.directory / "photos/inner")
    np.save("A.npy", np.random.default_rng(0).normal(size=(9, 36)))
    assert message in study("plan", study.write_grid(extra, data="photos"), exit_code=2)
