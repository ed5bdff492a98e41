"""`target=ids` gives the loss that a language model's own `labels=` gives."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import workbench as wb
from workbench.diagnostics.trial import Trial
from workbench.diagnostics.trial_training import train_in_depth
from workbench.training.settings import Settings

IDS = torch.randint(2, 20, (4, 7), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(7) > torch.tensor([[6], [5], [3], [2]]), -100)
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
fit = partial(wb.fit, progress=False)


def llama():
    config = transformers.LlamaConfig(intermediate_size=8, **SIZES)
    return transformers.LlamaForCausalLM(config)


def mixtral():
    config = transformers.MixtralConfig(
        intermediate_size=8,
        num_key_value_heads=2,
        num_local_experts=2,
        output_router_logits=True,
        router_aux_loss_coef=0.5,
        **SIZES,
    )
    return transformers.MixtralForCausalLM(config)


def bert():
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(intermediate_size=8, **dropouts, **SIZES)
    return transformers.BertForMaskedLM(config)


def t5():
    config = transformers.T5Config(
        d_kv=4, d_ff=8, dropout_rate=0, decoder_start_token_id=0, num_decoder_layers=1, **SIZES
    )
    return transformers.T5ForConditionalGeneration(config)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)

    def forward(self, ids):
        return self.head(self.embed(ids).cumsum(1))


class GptWithLabels(Gpt):
    def forward(self, ids, labels=None):
        logits = super().forward(ids)
        if labels is None:
            return logits
        return logits, F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


PROMPT = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
# Each with how far its labels are shifted.
MODELS = {
    "llama": (llama, 1),
    "mixtral": (mixtral, 1),
    "lora": (lambda: peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM")), 1),
    "lora without a task": (lambda: peft.get_peft_model(llama(), peft.LoraConfig()), 1),
    "prompt": (lambda: peft.get_peft_model(llama(), PROMPT), 1),
    "bert": (bert, 0),
    "t5": (t5, 0),
    "hand-written": (GptWithLabels, 1),
}


def logits_and_loss(model, labels):
    output = model(**{"ids" if isinstance(model, Gpt) else "input_ids": IDS}, labels=labels)
    return output if isinstance(output, tuple) else (output.logits, output.loss)


def own_figures(model, labels, shift):
    logits, loss = logits_and_loss(model, labels)
    guesses = logits.argmax(-1)
    if logits.shape[1] > 7:  # The last token of a learnt prompt predicts the first label.
        guesses = logits[:, -8:-1].argmax(-1)
    elif shift:
        guesses, labels = guesses[:, :-1], labels[:, 1:]
    return [loss.item(), (guesses == labels)[labels != -100].float().mean().item()]


@pytest.mark.parametrize("name", MODELS)
def test_fit_and_validation_give_the_models_own_figures(name):
    make, shift = MODELS[name]
    fit(model := make(), (IDS, LABELS), lr=0.03, epochs=6)
    wanted = own_figures(model, LABELS, shift)
    metrics = fit(model, (IDS, LABELS), lr=0, validation=(IDS, LABELS)).metrics.iloc[0]
    found = metrics[["loss", "accuracy", "val_loss", "val_accuracy"]].tolist()
    assert found == pytest.approx(wanted * 2, rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_capture_and_diagnosis_use_the_models_own_loss(name):
    model = MODELS[name][0]()
    capture = wb.capture(model, IDS, target=LABELS)
    result, end = train_in_depth(Trial.of(model, (IDS, LABELS), Settings(lr=0), steps=1))

    (loss := logits_and_loss(model, LABELS)[1]).backward()

    found = [capture.loss, *result.losses, end.loss.item()]
    assert found == pytest.approx([loss.item()] * 3, rel=1e-5)
    wanted = {path: p.grad for path, p in model.named_parameters() if p.grad is not None}
    torch.testing.assert_close({path: capture.weight_gradients[path] for path in wanted}, wanted)


class LogitsOnly(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


def shifting(output, target):
    return F.cross_entropy(output.logits[:, :-1].mT, target[:, 1:])


def shifting_by_hand(output, target):
    picked = output.logits[:, :-1].log_softmax(2).gather(2, target[:, 1:, None].clamp(min=0))
    return -picked[target[:, 1:] != -100].mean()


@pytest.mark.parametrize(
    ("wrap", "loss"),
    [
        (False, "ce"),
        (False, nn.CrossEntropyLoss()),
        (False, shifting),
        (False, shifting_by_hand),
        (True, None),
    ],
)
def test_a_given_loss_and_a_wrapped_model_are_shifted_once(wrap, loss):
    fit(model := llama(), (IDS, LABELS), lr=0.03, epochs=6)
    wanted = own_figures(model, LABELS, 1)
    model = LogitsOnly(model) if wrap else model
    result, end = train_in_depth(Trial.of(model, (IDS, LABELS), Settings(loss=loss, lr=0), 1))
    captured = [wb.capture(model, IDS, target=LABELS, loss=loss).loss, end.loss.item()]
    assert [*captured, *result.losses] == pytest.approx([wanted[0]] * 3, rel=1e-5)
    metrics = fit(model, (IDS, LABELS), loss=loss).metrics
    assert metrics.loc[0, ["loss", "accuracy"]].tolist() == pytest.approx(wanted)


@pytest.mark.parametrize("make", [Gpt, GptWithLabels, llama])
def test_targets_that_are_shifted_already_stay_as_they_are(make):
    model, x, y = make(), IDS[:, :-1], LABELS[:, 1:]
    output = model(x)
    wanted = F.cross_entropy(getattr(output, "logits", output).mT, y).item()
    assert wb.capture(model, x, target=y).loss == pytest.approx(wanted)
    assert fit(model, (x, y)).metrics.at[0, "loss"] == pytest.approx(wanted)


def test_validation_weighs_every_token_alike():
    model, data = llama(), {"input_ids": IDS, "labels": LABELS}
    wanted = own_figures(copy.deepcopy(model), LABELS, 1)[0]
    metrics = fit(model, data, validation=data, batch_size=2, lr=0).metrics
    assert metrics["val_loss"].iloc[-1] == pytest.approx(wanted)
