"""Models in the states that training, generating and wrapping leave them in."""

import inspect
import logging
import threading
from functools import wraps
from types import MethodType

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.exported import Holder, leaves

IDS, X = torch.arange(12).view(2, 6), torch.linspace(-1, 1, 20).view(5, 4)
EDGES = torch.tensor([[0, 1, 2, 3, 4], [1, 2, 3, 4, 2]])
TRUST = [
    "tests",
    "transformers",
    "peft",
    "diffusers",
    "torch_geometric",
    "torchmetrics",
    "lightning",
]


@pytest.fixture(params=["file", "source", "copy"])
def again(request, tmp_path):
    def remake(model):
        if request.param == "file":
            wb.save(model, tmp_path / "m.safetensors")
            return wb.build(wb.load(tmp_path / "m.safetensors", trust=TRUST))
        if request.param == "copy":
            return wb.build(wb.table(model))
        exec(wb.to_python(model), names := {})
        (made := names["build"]()).load_state_dict(model.state_dict())
        return made

    return remake


def assert_same(made, model, *args, **named):
    found, expected = (leaves(each.eval()(*args, **named)) for each in (made, model))
    assert expected
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2))


def test_a_peft_model_after_checkpointing_generating_and_hidden_states(again):
    from peft import LoraConfig, get_peft_model
    from transformers.modeling_utils import _CAN_RECORD_REGISTRY

    (base := llama()).gradient_checkpointing_enable()
    model = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False)).eval()
    model.generate(input_ids=IDS, max_new_tokens=1)
    expected = model(IDS, output_hidden_states=True).hidden_states
    known = dict(_CAN_RECORD_REGISTRY)
    _CAN_RECORD_REGISTRY.clear()  # As in a new process.
    try:
        made = again(model)
        found = made(IDS, output_hidden_states=True).hidden_states
    finally:
        _CAN_RECORD_REGISTRY.update(known)

    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert made.is_gradient_checkpointing
    assert made.get_input_embeddings()(IDS).requires_grad
    made.disable_input_require_grads()  # Its handle must lead to its own hook.
    hooks, originals = (each.get_input_embeddings()._forward_hooks for each in (made, model))
    assert len(hooks) == len(originals) - 1


@pytest.mark.parametrize("is_used", [False, True])
def test_a_used_model_goes_into_the_tensors_of_another_without_trust(is_used, tmp_path):
    model, other = llama(), llama()
    for each in (model, other)[: 1 + is_used]:
        each.gradient_checkpointing_enable()
        each(IDS, output_hidden_states=True)
    before = list(other.parameters())
    wb.save(model, tmp_path / "m.safetensors")

    wb.load(tmp_path / "m.safetensors", into=other)

    assert all(a is b for a, b in zip(other.parameters(), before, strict=True))
    assert other.is_gradient_checkpointing == is_used
    assert_same(other, model, IDS, output_hidden_states=True)


def test_a_forward_that_accelerate_wrapped_keeps_its_precision_and_signature(again):
    from accelerate.utils import convert_outputs_to_fp32

    # As `Accelerator.prepare` does, which would set the precision for the whole process.
    model = nn.Sequential(nn.Linear(4, 4))
    model._original_forward = model.forward
    mixed = torch.autocast("cpu", torch.bfloat16)(nn.Sequential.forward)
    model.forward = MethodType(convert_outputs_to_fp32(mixed), model)

    made = again(model)

    assert_same(made, model, X)
    assert not torch.equal(made(X), made._original_forward(X))
    assert list(inspect.signature(made.forward).parameters) == ["input"]


def test_a_lightning_module_after_fit(again, tmp_path):
    from lightning import Trainer

    from tests.support.lightning_models import Regressor

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = Trainer(max_steps=2, accelerator="cpu", **quiet)
    trainer.fit(model := Regressor(4), torch.utils.data.DataLoader(X))

    made = again(model)

    assert_same(made, model, X)
    assert (made._trainer, made.hparams) == (None, {"width": 4})
    made.mean.reset()
    made.mean.update(3.0)
    assert made.mean.compute() == 3 != model.mean.compute()
    wb.save(model, tmp_path / "own.safetensors")
    wb.load(tmp_path / "own.safetensors", into=model)
    assert model.trainer is trainer


def test_a_diffusers_unet_with_checkpointing_and_hooks(again):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = UNet2DModel(4, block_out_channels=[8], norm_num_groups=4, layers_per_block=1, **blocks)
    model.enable_gradient_checkpointing()
    model.enable_layerwise_casting(torch.bfloat16, torch.float32)
    made = again(model)
    assert_same(made, model, torch.randn(1, 3, 4, 4), 3)
    assert made.config == model.config


def test_graph_networks_with_a_generated_forward_and_a_sparse_cache(again):
    from torch_geometric.nn import GCNConv, Sequential
    from torch_geometric.utils import to_torch_csr_tensor

    model = Sequential("x, e", [(GCNConv(4, 3, cached=True), "x, e -> x"), nn.Tanh()])
    Sequential("x", [(nn.ReLU(), "x -> x")])  # This replaces the class's forward.
    model(X, adjacency := to_torch_csr_tensor(EDGES))
    assert_same(again(model), model, X, adjacency)


def scale_by(factor, module):
    def scale(value, times=1):
        return value * factor if times == 1 else value

    @wraps(module.forward)
    def forward(x, *, shift=1):
        return scale(original(x)) + shift

    original, module.forward = module.forward, forward
    return module


def test_a_local_function_is_bound_to_the_new_model(again):
    made = again(scale_by(torch.tensor(3.0), model := nn.Linear(4, 2)))
    expected = 3 * nn.functional.linear(X, model.weight, model.bias) + 1
    nn.init.zeros_(model.weight)
    assert torch.equal(made(X), expected)


def test_an_object_that_holds_a_result_of_the_last_forward(again):
    model = nn.Linear(4, 2)
    model.posterior = torch.distributions.Normal(model(X), 1.0)
    assert torch.equal(again(model).posterior.mean, model(X))


def test_a_compiled_forward_and_a_logger(again):
    model = nn.Linear(4, 2)
    model.forward = torch.compile(model.forward, backend="eager")
    model.log = logging.getLogger("model")
    made = again(model)
    assert torch.equal(made(X), nn.functional.linear(X, model.weight, model.bias))
    assert made.log is model.log


class Locked(nn.Module):
    """Has a lock, which it makes again after pickling."""

    def __init__(self):
        super().__init__()
        self.lock, self.cache = threading.Lock(), {"x": 1}

    def __getstate__(self):
        del self.__dict__["lock"]
        return self.__dict__ | {"cache": {}}

    def __setstate__(self, state):
        super().__setstate__(state)
        self.lock = threading.Lock()


def test_a_class_says_what_is_left_out_and_makes_it_again(again):
    made = again(model := Locked())
    assert made.lock is not model.lock
    assert (made.cache, model.cache) == ({}, {"x": 1})


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1

    return step


@pytest.mark.parametrize("write", [wb.to_python, lambda m: wb.save(m, "m.safetensors")])
def test_a_function_that_assigns_an_outer_variable_is_refused(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(wb.TableError, match=r"Its step holds counter\.<locals>\.step"):
        write(Holder(step=counter()))


class Fussy:
    """Cannot be put together from its own state."""

    def __getstate__(self):
        return 1

    def __setstate__(self, state):
        raise RuntimeError("No.")


def test_source_that_would_fail_is_refused():
    with pytest.raises(wb.TableError, match="would fail with RuntimeError: No"):
        wb.to_python(Holder(part=Fussy()))


TANH = {"@name": "torch.tanh"}


@pytest.mark.parametrize(
    "options",
    [
        {"f": {"@call": TANH, "args": (1,)}},
        {"f": {"@bound": [TANH, 1]}},
        {"f": {"@closure": "f", "in": TANH, "variables": {}, "attributes": {}}},
        {"@setstate": True},
    ],
)
def test_remaking_functions_and_state_takes_trust(options):
    with pytest.raises(wb.TableError, match=r"trust=\['torch'\]"):
        wb.build([(0, "torch.nn.modules.linear.Identity", "", {"@tensors": [], **options})])
