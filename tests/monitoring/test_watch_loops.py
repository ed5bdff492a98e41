"""Where a step ends and what belongs to it, in the loops that people write and use."""

import copy
import math
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from tests.support.models import assert_same_state, mlp
from tests.support.watched import assert_agree, expected, recorded

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(2))
Y = (X[:, 0] > 0).long()
SGD = partial(torch.optim.SGD, lr=0.1)


def loss(model, rows=slice(None)):
    return F.cross_entropy(model(X[rows]), Y[rows], reduction="sum") / len(X)


@pytest.fixture
def model():
    return mlp()


@pytest.fixture
def wanted(model):
    return expected(model, loss, SGD)


@pytest.fixture
def optimizer(model, wanted):
    return SGD(model.parameters())


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()


def test_accumulated_batches_count_as_one(model, optimizer, wanted):
    with wb.watch(model, optimizer) as run:
        for rows in (slice(5), slice(5, 6), slice(6, None)):
            loss(model, rows).backward()
        optimizer.step()
    assert run.steps == 1
    assert_agree(recorded(run), wanted)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_other_passes_around_a_step_do_not_pollute_it(model, optimizer, wanted, mode):
    def evaluate():
        with mode():
            return model.eval()(100 * X), model.train()

    with wb.watch(model, optimizer) as run:
        kept = evaluate()
        value = loss(model)
        evaluate()
        value.backward()
        evaluate()
        wb.capture(model, 100 * X)
        wb.shapes(model, X)
        optimizer.step()
    assert kept[0].shape == (16, 2)
    assert_agree(recorded(run), wanted)


def test_a_pass_in_another_thread_does_not_pollute_a_step(model, optimizer, wanted):
    def evaluate(*_):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=torch.no_grad()(model), args=(100 * X,))
            thread.start()
            thread.join()

    model[2].register_forward_hook(evaluate)
    with wb.watch(model, optimizer) as run:
        train(model, optimizer)
    assert_agree(recorded(run), wanted)


@pytest.mark.parametrize("to_none", [True, False])
def test_gradients_that_were_cleared_belong_to_no_step(model, optimizer, wanted, to_none):
    """As a GAN's discriminator has them, after the generator's step."""
    with wb.watch(model, optimizer) as run:
        model(100 * X).sum().backward()
        optimizer.zero_grad(to_none)
        loss(model).backward()
        optimizer.step()
    assert_agree(recorded(run), wanted)


def test_two_losses_on_a_retained_graph_add_up(model, optimizer, wanted):
    with wb.watch(model, optimizer) as run:
        value = loss(model)
        (0.25 * value).backward(retain_graph=True)
        (0.75 * value).backward()
        optimizer.step()
    assert_agree(recorded(run), wanted)


def test_a_gradient_for_the_input_is_no_step(model):
    wanted = expected(model, loss)
    with wb.watch(model, every=1) as run:
        x = (100 * X).requires_grad_()
        torch.autograd.grad(model(x).sum(), x)
        loss(model).backward()
    assert run.steps == 1
    assert_agree(recorded(run), wanted)


def test_a_gradient_penalty_shows_the_gradients_of_the_penalty(model):
    with wb.watch(model) as run:
        x, outputs = X.clone().requires_grad_(), []
        model[0].register_forward_hook(lambda *args: outputs.append(args[2]))
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (wanted,) = torch.autograd.grad(slope.square().sum(), outputs, retain_graph=True)
        slope.square().sum().backward()
    gradients = recorded(run).xs((0, "gradient"), level=("call", "what"))["norm"]
    assert gradients["0"] == pytest.approx(wanted.norm().item())
    assert "4" not in gradients


def test_a_retained_graph_that_serves_again_after_clearing(model, optimizer, wanted):
    with wb.watch(model, optimizer) as run:
        value = loss(model)
        (100 * value).backward(retain_graph=True)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    assert_agree(recorded(run), wanted)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_long_validation_that_keeps_its_graphs_and_a_trace_cost_no_rows(model, optimizer, wanted):
    with wb.watch(model, optimizer) as run:
        total = sum(model.eval()(X).sum() for _ in range(300))
        torch.jit.trace(model.train(), X)
        train(model, optimizer)
    assert total.requires_grad
    assert run.notes == []
    assert_agree(recorded(run), wanted)


def test_only_the_first_calls_of_a_row_are_recorded(model):
    with pytest.warns(UserWarning, match="first 256 calls"), wb.watch(model) as run:
        sum(model(X).sum() for _ in range(300)).backward()
    assert run.frame()["call"].max() == 255


def test_a_rows_own_hook_counts_as_part_of_it(model):
    model[0].register_forward_hook(lambda module, args, output: 100 * output)
    wanted = expected(model, loss)
    with wb.watch(model) as run:
        loss(model).backward()
    assert_agree(recorded(run), wanted)
    assert len(model[0]._forward_hooks) == 1


def test_another_optimiser_than_the_loops_is_pointed_out(model, optimizer):
    with pytest.warns(UserWarning, match="the one that the loop uses"), wb.watch(model, optimizer):
        train(model, SGD(model.parameters()), 12)


def test_the_watched_optimiser_follows_a_benchs_edits(model, optimizer):
    bench = wb.Workbench(model, X)
    with wb.watch(model, optimizer, every=1):
        bench.set("0", out_features=9)
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())


def test_a_failed_pass_leaves_no_trace(model, optimizer, wanted):
    handle = model[3].register_forward_pre_hook(lambda *_: 1 / 0)
    with wb.watch(model, optimizer) as run:
        with pytest.raises(ZeroDivisionError):
            model(100 * X)
        handle.remove()
        train(model, optimizer)
    assert_agree(recorded(run), wanted)


def test_a_loop_may_call_the_rows_itself(model, optimizer, wanted):
    with wb.watch(model, optimizer) as run:
        F.cross_entropy(model[2:](model[1](model[0](X))), Y).backward()
        optimizer.step()
    assert_agree(recorded(run), wanted.drop("", level="path"))


@pytest.mark.parametrize("make", [SGD, torch.optim.LBFGS])
def test_a_step_with_a_closure(model, make):
    plain, wanted = copy.deepcopy(model), expected(model, loss)

    def step(model, optimizer):
        optimizer.step(lambda: (optimizer.zero_grad(), (v := loss(model)).backward(), v)[2])

    step(plain, make(plain.parameters()))
    with wb.watch(model, optimizer := make(model.parameters()), every=1) as run:
        step(model, optimizer)
    assert run.steps == 1
    assert_agree(recorded(run).query("what != 'update'"), wanted)
    assert_same_state(model, plain)


def test_a_scheduler_and_an_optimiser_that_calls_its_parent_make_one_step_each(model, wanted):
    class Mine(torch.optim.SGD):
        def step(self):
            super().step()

    SGD(model.parameters())  # The first of a class wraps its `step`.
    optimizer = Mine(model.parameters(), lr=0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with wb.watch(model, optimizer, every=1) as run:
        train(model, optimizer, 2)
    assert run.steps == 2
    assert_agree(recorded(run), wanted)


@pytest.mark.parametrize("way", ["plain", "unscaled", "fused"])
def test_a_scalers_gradients_are_unscaled_and_a_withheld_step_is_no_fault(model, wanted, way):
    optimizer, scaler = SGD(model.parameters(), fused=way == "fused"), torch.amp.GradScaler("cpu")
    with wb.watch(model, optimizer, every=1, scaler=scaler) as run:
        for factor in (math.inf, 1, 1):
            optimizer.zero_grad()
            scaler.scale(factor * loss(model)).backward()
            if way == "unscaled":
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert run.steps == 3
    assert set(recorded(run, 0).index.unique("what")) <= {"activation", "weight"}
    assert_agree(recorded(run, 1), wanted)
    assert run.frame()["nonfinite"].sum() == 0


def test_a_scaler_without_an_optimiser(model):
    wanted, scaler = expected(model, loss), torch.amp.GradScaler("cpu")
    with wb.watch(model, scaler=scaler) as run:
        scaler.scale(loss(model)).backward()
    assert_agree(recorded(run), wanted)


def test_a_layer_that_is_unfrozen_on_the_way_joins_in(model, optimizer):
    model[0].requires_grad_(False)
    with wb.watch(model, optimizer, every=1) as run:
        train(model, optimizer)
        model[0].requires_grad_(True)
        wanted = expected(model, loss, SGD)
        train(model, optimizer)
    assert list(recorded(run).loc["0.weight", 0].index) == ["weight"]
    assert_agree(recorded(run, 1), wanted)


def test_every_spaces_the_records(model, optimizer):
    with wb.watch(model, optimizer, every=4) as run:
        train(model, optimizer, 8)
        wanted = expected(model, loss, SGD)
        train(model, optimizer, 2)
    train(model, optimizer)
    assert (run.steps, list(run.frame()["step"].unique())) == (10, [0, 4, 8])
    assert_agree(recorded(run, 8), wanted)


def test_auto_waits_until_a_record_is_paid_for_unless_the_loss_is_nan(
    model, optimizer, monkeypatch
):
    now = [0.0]
    ticks = iter(range(10**6))
    monkeypatch.setattr("workbench.monitoring.guard.perf_counter", lambda: next(ticks))
    monkeypatch.setattr("workbench.monitoring.schedule.perf_counter", lambda: now[0])
    with wb.watch(model, optimizer) as run:
        train(model, optimizer, 5)
        now[0] = 1e6
        train(model, optimizer, 5)
        run.log(loss=math.nan)
        train(model, optimizer, 5)
    assert list(run.frame()["step"].unique()) == [0, 6, 11]


@pytest.mark.parametrize("when", ["before backward", "before the step", "after the step"])
@pytest.mark.parametrize("every", [1, 3])
def test_a_metric_belongs_to_its_step_wherever_it_is_logged(model, optimizer, when, every):
    with wb.watch(model, optimizer, every=every) as run:
        for step in range(7):
            optimizer.zero_grad()
            value = loss(model)
            for place, work in (("backward", value.backward), ("the step", optimizer.step)):
                if when == f"before {place}":
                    run.log(count=torch.tensor(step))
                work()
            if when == "after the step":
                run.log(count=np.float32(step))
        run.log(final=1)
    assert run.metrics["count"].tolist() == run.metrics["step"].tolist() == list(range(7))
    assert run.metrics["final"].dropna().index.tolist() == [6]


@pytest.mark.parametrize("metrics", [{"loss": X}, {"loss": "0.5"}, {"loss": None}, {"step": 1}])
def test_a_metric_is_one_number(model, metrics):
    with wb.watch(model) as run, pytest.raises(wb.TableError, match=next(iter(metrics))):
        run.log(**metrics)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_lightning(model, wanted, accumulate):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = model, SGD(model.parameters())

        def training_step(self, batch, _):
            run.log(loss=(value := F.cross_entropy(self.model(batch[0]), batch[1])))
            return value

        def validation_step(self, batch, _):
            self.model(100 * batch[0])

        def configure_optimizers(self):
            return self.optimizer

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        max_epochs=3, accelerator="cpu", accumulate_grad_batches=accumulate, **quiet
    )
    module, data = Module(), DataLoader(TensorDataset(X, Y), 16 // accumulate)
    with wb.watch(model, module.optimizer, every=1) as run:
        trainer.fit(module, data, data)
    assert run.metrics["step"].tolist() == [0, 1, 2]
    assert_agree(recorded(run), wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("gives_optimizer", [True, False])
def test_the_transformers_trainer(tmp_path, gives_optimizer):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    tokens = torch.randint(20, (8, 6))

    def trained(watch):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20))
        optimizer = SGD(model.parameters()) if gives_optimizer else None
        settings = TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            num_train_epochs=2,
            eval_strategy="epoch",
            save_strategy="no",
            use_cpu=True,
            report_to=[],
        )
        data = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = Trainer(model, settings, None, data, data, optimizers=(optimizer, None))
        run = wb.watch(model, optimizer, every=1) if watch else None
        trainer.train()
        return model, run

    (model, run), (plain, _) = trained(True), trained(False)
    assert_same_state(model, plain)
    assert (run.steps, run.notes) == (4 if gives_optimizer else 8, [])
    block = run.frame().query("path == 'transformer.h.0.mlp'")
    assert block["what"].tolist() == ["activation", "gradient"] * run.steps
