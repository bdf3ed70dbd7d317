"""Users pickle the public classes, as torch.save does with all that it is given."""

import pickle

import torchcairn as tc


def test_a_pickle_names_a_class_by_its_public_name():
    assert pickle.dumps(tc.Value, protocol=0).startswith(b"ctorchcairn\nValue\n")
