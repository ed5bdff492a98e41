"""Edits of other libraries' forwards, against subclasses and patches that are written by hand."""

import copy
import pickle
from functools import partial

import pytest
import timm
import torch
from accelerate import Accelerator, hooks
from accelerate.state import AcceleratorState
from diffusers.models.attention_processor import Attention
from torch.nn import functional as F
from torchvision.models import DenseNet, resnet18
from transformers.models.llama import modeling_llama

import workbench as wb
from tests.support import pretrained
from tests.support.forwards import Net, X, assert_computes, edited
from tests.support.pretrained import assert_refuses, llama

IDS = torch.arange(3, 15).view(2, 6)
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def test_densenets_relu_becomes_a_gelu():
    def by_hand(model, x):
        return model.classifier(F.gelu(model.features(x)).mean((2, 3)))

    model = DenseNet(4, (1, 1), 4, num_classes=3)
    keys = list(model.state_dict())
    edited(model, ("replace", ":relu", "gelu"), example=IMAGES)
    assert_computes(model, by_hand, IMAGES)
    assert list(model.state_dict()) == keys


def test_resnets_residual_adds_and_its_inner_method():
    model = resnet18(num_classes=3).eval()
    reference = copy.deepcopy(model)
    block = reference.layer1[0]
    block.forward = lambda x: (block.bn2(block.conv2(block.bn1(block.conv1(x)).relu())) + x).tanh()
    block.register_forward_hook(lambda module, args, output: output.relu())
    reference.fc.register_forward_pre_hook(lambda module, args: args[0].sigmoid())
    bench = wb.Workbench(model, IMAGES)
    bench.insert("tanh", after="layer1.0:add")
    bench.insert("sigmoid", after=":flatten")
    found, expected = (each(IMAGES) for each in (model, reference))
    assert torch.equal(found, expected)
    torch.autograd.backward([found.sum(), expected.sum()])
    assert torch.equal(model.conv1.weight.grad, reference.conv1.weight.grad)


class LayerWithDropout(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, *args, **kwargs):
        x = x + self.self_attn(self.input_layernorm(x), **kwargs)[0]
        x = F.dropout(x, 0.5, self.training)
        return x + self.mlp(self.post_attention_layernorm(x))


def test_a_dropout_after_a_llama_blocks_residual_add(tmp_path):
    model = llama()
    reference = copy.deepcopy(model)
    reference.model.layers[0].__class__ = LayerWithDropout
    bench = wb.Workbench(model, IDS)
    bench.insert("dropout", {"p": 0.5}, after="model.layers.0:add")
    assert_refuses(model, tmp_path, "has an edited forward")
    wb.save(model, tmp_path / "model.safetensors")
    loaded = wb.build(wb.load(tmp_path / "model.safetensors", trust=["transformers"]))

    def results(each):
        generated = each.eval().generate(IDS, max_new_tokens=3, do_sample=False)
        each.train().gradient_checkpointing_enable()
        torch.manual_seed(0)
        output = each(IDS, labels=IDS, output_hidden_states=True)
        output.loss.backward()
        return generated, output.hidden_states, each.model.embed_tokens.weight.grad

    twins = [pickle.loads(pickle.dumps(model)), loaded, copy.deepcopy(model)]
    torch.testing.assert_close([*map(results, twins)], [results(reference)] * 3)
    bench.undo()
    model.save_pretrained(tmp_path)


def test_the_softmax_of_one_eager_attention_and_a_decorated_forward():
    model = llama(attn_implementation="eager").eval()
    bench = wb.Workbench(model, IDS)
    bench.replace("model.layers.1.self_attn:softmax", "sigmoid")
    bench.insert("tanh", after="model.norm")
    exec(wb.to_python(model), names := {})
    (built := names["build"]()).load_state_dict(model.state_dict())
    for each in (model, built):
        output = each.model(IDS, output_attentions=True)
        is_normalised = [torch.allclose(a.sum(-1), torch.ones(())) for a in output.attentions]
        assert is_normalised == [True, False]
        assert output.last_hidden_state.abs().max() <= 1


def test_timms_forward_features_has_the_edit_too():
    model = timm.create_model("test_vit", img_size=32).eval()
    reference = copy.deepcopy(model)
    reference.pos_embed.data.zero_()
    edited(model, ("remove", ":add"), example=IMAGES)
    assert torch.equal(model.forward_features(IMAGES), reference.forward_features(IMAGES))


def test_an_operation_in_a_diffusers_attention_processor():
    model = torch.nn.Sequential(Attention(8, heads=2, dim_head=4, residual_connection=True))
    x, reference = torch.randn(2, 5, 8), copy.deepcopy(model)
    reference[0].residual_connection = False
    edited(model, ("replace", "0:add", "mul"), example=x)
    assert torch.equal(model(x), reference(x) * x)
    with pytest.raises(wb.TableError, match="3 inputs"):
        edited(model, ("remove", "0:scaled_dot_product_attention"), example=x)


def test_the_forward_that_accelerates_hook_has_stored_follows_edits_and_undo():
    model = Net().eval()
    before, bench = model(X), edited(model, ("replace", ":relu", "tanh"))
    hooks.add_hook_to_module(model, hooks.ModelHook())
    bench.replace(":add", "mul")
    assert torch.equal(model(X), model.b(model.a(X).tanh()) * X)
    bench.undo(), bench.undo()
    assert torch.equal(model(X), before)


def test_an_edited_forward_in_mixed_precision_is_saved_and_not_undone_behind_it(tmp_path, request):
    reset = partial(AcceleratorState._reset_state, reset_partial_state=True)
    reset()  # An earlier test's Trainer has fixed the precision for the whole process.
    request.addfinalizer(reset)
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    bench = edited(Net().eval(), ("replace", ":relu", "tanh"))
    model = accelerator.prepare(bench.model)
    wb.save(model, file := tmp_path / "model.safetensors")
    exec(wb.to_python(model), names := {})
    (built := names["build"]()).load_state_dict(model.state_dict())
    for twin in (built, wb.build(wb.load(file, trust=["tests"]))):
        assert torch.equal(twin(X), model(X))
    with pytest.raises(wb.TableError, match="Unwrap the model first"):
        bench.undo()
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    bench.undo()
    assert torch.equal(model(X), model.b(model.a(X).relu()) + X)


def test_a_model_from_a_checkpoint_is_edited_and_needs_trust_in_its_own_library_alone(tmp_path):
    model = pretrained.reloaded(pretrained.llama(), tmp_path)
    wb.Workbench(model, pretrained.IDS).insert("tanh", after="model.layers.0:add")
    wb.save(model, file := tmp_path / "edited.safetensors")
    loaded = wb.build(wb.load(file, trust=["transformers"]))
    assert torch.equal(pretrained.output(loaded), pretrained.output(model))
