"""Users pickle the public classes, as torch.save does with all that it is given."""

import pickle

import torchcairn as tc
from helpers import ROOT


def test_a_pickle_names_a_class_by_its_public_name():
    assert pickle.dumps(tc.Value, protocol=0).startswith(b"ctorchcairn\nValue\n")


def test_the_pickles_of_the_first_release_load(path):
    box, rng, checkpoint, tensor = pickle.loads(
        (ROOT / "tests/data/first_release/objects.pickle").read_bytes()
    )
    assert (box, rng.resize, tensor.shape) == (tc.Value(3), "keep", (2,))
    checkpoint.rng = rng
    assert tc.load(checkpoint.save(path), select="epoch") == {"epoch": 7}
