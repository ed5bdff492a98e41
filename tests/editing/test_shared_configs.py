"""An edit never changes a config object that another model, or the user, may hold too."""

import copy
from dataclasses import dataclass

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import workbench as wb

IDS = torch.tensor([[5, 9, 3, 7]])
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 20}
EDITS = {
    "a layer": lambda bench, at: bench.remove(f"{at}model.layers.0"),
    "a width": lambda bench, at: bench.set(f"{at}lm_head", out_features=30),
    "a class": lambda bench, at: bench.replace(
        [f"{at}model.layers.{number}.mlp.act_fn" for number in range(2)], "relu"
    ),
}


class Pair(nn.ModuleDict):
    def forward(self, ids):
        return [model(ids) for model in self.values()]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("together", [False, True])
def test_a_teacher_keeps_the_config_that_it_shared_with_an_edited_student(edit, together):
    config = hf.LlamaConfig(**SIZES, intermediate_size=12)
    teacher, student = (hf.LlamaForCausalLM(config).eval() for _ in range(2))
    values, expected = config.to_dict(), teacher(IDS, labels=IDS).loss
    bench = wb.Workbench(Pair({"t": teacher, "s": student}) if together else student, IDS)

    edit(bench, "s." if together else "")

    for _ in range(2):
        assert teacher.config is teacher.model.layers[0].mlp.config is config
        assert student.config is student.model.layers[0].mlp.config is not config
        assert config.to_dict() == values
        assert teacher(IDS, labels=IDS).loss == expected
        fresh = hf.LlamaForCausalLM(copy.deepcopy(student.config)).eval()
        fresh.load_state_dict(student.state_dict())
        torch.testing.assert_close(student(IDS, labels=IDS).loss, fresh(IDS, labels=IDS).loss)
        assert "save_pretrained" not in vars(teacher) | vars(student)
        bench.undo()
        assert student.config is student.model.layers[0].mlp.config is config
        assert config.to_dict() == values
        bench.redo()


def test_what_the_user_sets_on_the_copy_survives_undo_and_redo():
    bench = wb.Workbench(model := hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, intermediate_size=4)))
    bench.remove("model.layers.0")
    model.config.use_cache = False
    bench.undo()
    assert (model.config.use_cache, model.config.num_hidden_layers) == (False, 2)
    model.config.pad_token_id = 1
    bench.redo()
    assert (model.config.pad_token_id, model.config.num_hidden_layers) == (1, 1)


def test_a_config_inside_another():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2}
    config = hf.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32})
    model, values = hf.CLIPModel(config), config.to_dict()

    wb.Workbench(model).remove("text_model.encoder.layers.0")

    assert config.to_dict() == values
    assert model.config.text_config is model.text_model.config
    assert model.config.text_config.num_hidden_layers == 1


def test_an_adapters_config():
    config = peft.LoraConfig(r=2, target_modules=["0"])
    one, other = (peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config) for _ in range(2))
    wb.Workbench(one, torch.ones(1, 4)).set("base_model.model.0.lora_A.default", out_features=3)
    assert [model.peft_config["default"].r for model in (one, other)] == [3, 2]


@dataclass
class Options:
    n_layer: int = 3
    hidden_size: int = 4


class Stack(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options = options
        self.first = nn.Linear(2, options.hidden_size)
        self.layers = nn.ModuleList(nn.Tanh() for _ in range(options.n_layer))

    def forward(self, x):
        x = self.first(x).view(-1, self.options.hidden_size)
        for number in range(self.options.n_layer):
            x = self.layers[number](x)
        return x


@pytest.mark.parametrize("together", [False, True])
def test_a_config_of_the_users_own(together):
    teacher, student = Stack(options := Options()), Stack(options)
    expected = teacher(x := torch.randn(3, 2))

    wb.Workbench(Pair({"t": teacher, "s": student}) if together else student).remove(
        "s." * together + "layers.0"
    )
    wb.Workbench(student, x).set("first", out_features=6)

    assert (teacher.options, student.options) == (Options(3, 4), Options(2, 6))
    assert torch.equal(teacher(x), expected)
    assert student(x).shape == (3, 6)
