"""model.offload_activations. On a CPU the copies stay on the host, and their order is as on a GPU."""

import weakref
from dataclasses import replace

import torch

from sft_app.model import offloading
from sft_app.model.batch import PackedBatch
from tests.families import tiny_family_model
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step
from tests.training.support import assert_same_curve


def offloaded(base):
    model = packed_lm(base, gradient_checkpointing=True)
    model.switch.use(replace(model.path, offloads=True))
    return model


def test_loss_and_gradient_are_the_reference_model_s():
    base, samples = tiny_family_model("llama"), random_samples([20, 31, 17], prefix=8)
    wanted = reference_step(base, samples)
    assert max(errors(training_step(offloaded(base), packs_for("packed", samples, True)), wanted)) < 1e-5


def test_inputs_leave_the_device_and_each_comes_back_a_layer_ahead(monkeypatch):
    base, inputs, events = tiny_family_model("llama"), [], []
    for number, layer in enumerate(base.model.layers):
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        layer.mlp.register_forward_pre_hook(lambda *_, number=number: events.append(number))
    copy = offloading._SavedInput._start_copy
    monkeypatch.setattr(offloading._SavedInput, "_start_copy", lambda *args: events.append("copy") or copy(*args))
    (pack,) = packs_for("packed", random_samples([20, 31]))
    loss = offloaded(base)(PackedBatch.from_arrays(pack)).total
    assert [storage() is not None for storage in inputs] == [False, False, False, True]
    loss.backward()
    assert events == ["copy", 0, "copy", 1, "copy", 2, 3, "copy", 3, "copy", 2, "copy", 1, 0]


def test_a_run_has_the_same_curve(run, unbroken):
    assert run.train("model.offload_activations=true", "verify.at_start=true") == 0
    assert_same_curve(run, unbroken)


def test_a_copy_that_comes_back_changed_is_caught(run, monkeypatch, capsys):
    monkeypatch.setattr(offloading._SavedInput, "_start_copy", _copy_with_a_fault)
    assert run.train("model.offload_activations=true", "verify.at_start=true") == 1
    assert "model.offload_activations=false" in capsys.readouterr().err


def _copy_with_a_fault(saved, target, source):
    target.copy_(source.roll(1, 1))
    saved._copied = torch.cpu.Event()
