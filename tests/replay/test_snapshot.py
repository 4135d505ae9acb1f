import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from sharded.kernels import native
from sharded.replay.snapshot import Snapshot


class Layer(nn.Linear):
    scale = 1.0


def new_model():
    model = nn.Sequential(type("Own", (Layer,), {})(3, 3), nn.ReLU())
    model.settings = {"scales": [1.0, 2.0], "names": {"a"}}
    return model


CHANGES = {
    "an attribute": lambda model: setattr(model[1], "inplace", True),
    "a new attribute": lambda model: setattr(model[0], "scale", 2.0),
    "a class's attribute": lambda model: setattr(type(model[0]), "scale", 2.0),
    "a method": lambda model: setattr(type(model[0]), "forward", lambda self, x: x),
    "the class": lambda model: setattr(model[1], "__class__", nn.SiLU),
    "an item of a list": lambda model: model.settings["scales"].reverse(),
    "an item of a set": lambda model: model.settings["names"].add("b"),
    "a hook": lambda model: model[0].register_forward_hook(print),
    "a module": lambda model: model.append(nn.ReLU()),
    "the mode": lambda model: model.eval(),
    "the dtype": lambda model: model.double(),
    "a weight's memory": lambda model: model.share_memory(),
    "a weight's strides": lambda model: setattr(model[0].weight, "data", model[0].weight.data.T),
}


@pytest.mark.parametrize("extension", [native.cpu, None], ids=["native", "python"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows(change, extension):
    model = new_model()
    with mock.patch.object(native, "cpu", extension):
        snapshot = Snapshot(model)
        model[0].weight.detach().add_(1)
        assert snapshot.renewed() is snapshot
        CHANGES[change](model)
        assert snapshot.renewed().description != snapshot.description


def test_a_change_that_is_undone_leaves_an_equal_description():
    model = new_model()
    description = Snapshot(model).description
    model.settings = {"scales": [1.0, 2.0], "names": {"a"}}
    model[0].register_forward_hook(print).remove()
    assert Snapshot(model).description == description


def test_a_description_keeps_no_weight_alive():
    model = new_model()
    description, storage = Snapshot(model).description, weakref.ref(model[0].weight.untyped_storage())
    model[0].weight = nn.Parameter(torch.ones(4, 3))
    assert storage() is None and Snapshot(model).description != description
