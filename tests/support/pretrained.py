"""Tiny transformers models, and checks of what `save_pretrained` writes for them."""

import pytest
import torch
import transformers as hf

IDS = torch.tensor([[5, 9, 3, 7, 11, 4], [8, 6, 12, 3, 9, 10]])
PADDING = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]])
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "vocab_size": 50,
    "pad_token_id": 0,
}
BERT, LLAMA = "bert.encoder.layer.{}.", "model.layers.{}."


def make(name, **options):
    cls = getattr(hf, name)
    return cls(cls.config_class(**options)).eval()


def bert():
    names = {0: "no", 1: "yes", 2: "maybe"}
    return make("BertForSequenceClassification", **SIZES, id2label=names)


def llama(name="Llama", **options):
    return make(f"{name}ForCausalLM", **SIZES, num_key_value_heads=2, head_dim=8, **options)


def both(path):
    return [path.format(number) for number in range(2)]


def output(model, *inputs):
    with torch.no_grad():
        result = model.eval()(*inputs or (IDS,))
    return result if isinstance(result, torch.Tensor) else result[0]


def reloaded(model, folder, *inputs):
    model.save_pretrained(folder)
    loaded = type(model).from_pretrained(folder)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    torch.testing.assert_close(output(loaded, *inputs), output(model, *inputs))
    return loaded


def assert_refuses(model, folder, reason=""):
    with pytest.raises(RuntimeError, match=f"{reason}.*wb.save.*wb.to_python"):
        model.save_pretrained(folder / "refused", safe_serialization=True)
    assert not (folder / "refused").exists()
