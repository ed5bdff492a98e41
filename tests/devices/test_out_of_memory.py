"""Running out of memory leaves the model whole, frees the memory, and names a batch that fits."""

import gc
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from tests.support import simulator
from tests.support.devices import GPU
from tests.support.models import Tied, fingerprint, seed
from tests.support.view import until
from workbench.memory import free_memory
from workbench.training import update_backup

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
Y = X.argmax(1)
FOR_GOOD = 10**9


@pytest.fixture
def _quick(monkeypatch):
    """Leaves out what takes long after each of many failures."""
    monkeypatch.setattr("workbench.out_of_memory.gc", SimpleNamespace(collect=int))
    monkeypatch.setattr("workbench.analysis.profiling.advice.forecast", None)


def used():
    return sum(map(torch.accelerator.memory_allocated, range(torch.accelerator.device_count())))


def step(bench):
    device = bench.model[0].weight.device
    bench.optimizer.zero_grad()
    bench.model(X.to(device)).square().mean().backward()
    bench.optimizer.step()


def trained_bench(*edits, device="sim:0", **inputs):
    """It has gradients and an optimiser's state, and has trained before and after each edit."""
    seed(0)
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 4)
    layers[0].weight.data[::2] *= 30  # A narrowing then keeps units that no slice could select.
    layers[1].weight.data[::2] *= 30
    layers[3].weight.data[:, ::2] *= 30
    model = nn.Sequential(*layers).to(device)
    bench = wb.Workbench(model, X, optimizer=torch.optim.Adam(model.parameters()), **inputs)
    for edit in (lambda bench: None, *edits):
        edit(bench)
        step(bench)
    return bench


def values(bench):
    state = bench.optimizer.state_dict()
    tensors = [*bench.model.state_dict().values()]
    tensors += [tensor for _, each in sorted(state["state"].items()) for tensor in each.values()]
    return [(t.device, t.tolist()) for t in tensors], state["param_groups"], bench.script()


def whole(bench):
    held = [id(p) for group in bench.optimizer.param_groups for p in group["params"]]
    return fingerprint(bench.model), values(bench), held


def narrow(bench):
    bench.set("0", out_features=3)


def reset(bench):
    bench.init("", "normal")


def move(bench):
    bench.to("sim:1")


def restore(bench):
    bench.restore(2)


undo, redo = wb.Workbench.undo, wb.Workbench.redo
CHANGES = {
    "widen": (trained_bench, lambda bench: bench.set("0", out_features=9)),
    "insert": (trained_bench, lambda bench: bench.insert("linear", "6, 6", after="2")),
    "duplicate": (trained_bench, lambda bench: bench.duplicate("1")),
    "init": (trained_bench, reset),
    "undo": (lambda: trained_bench(narrow), undo),
    "undo of a refit": (lambda: trained_bench(narrow, data=(X, Y)), undo),
    "undo of init": (lambda: trained_bench(reset), undo),
    "undo after a move": (lambda: trained_bench(narrow, move), undo),
    "redo": (lambda: trained_bench(narrow, undo), redo),
    "restore": (lambda: trained_bench(narrow, reset, undo, undo), restore),
    "move": (trained_bench, move),
    "move from the host": (lambda: trained_bench(device="cpu"), move),
}


@pytest.mark.simulated
@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize("failures", [1, FOR_GOOD], ids=["once", "for good"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_whole_or_not_made_whichever_allocation_fails(name, failures, monkeypatch):
    monkeypatch.setattr("workbench.editing.checksums._SMALL", 32)
    make, change = CHANGES[name]
    bench = make()
    seed(1)
    change(bench)
    wanted, refusals, before = values(bench), 0, whole(bench := make())
    for number in count(1):
        seed(1)
        start = simulator.settings.allocations
        try:
            with simulator.failing(number, failures):
                change(bench)
        except wb.TableError as error:
            refusals += 1
            assert (error.code, whole(bench)) == ("out_of_memory", before), number  # noqa: PT017
            continue
        assert values(bench) == wanted, number
        if simulator.settings.allocations - start < number:
            break
        before = whole(bench := make())
    assert refusals or name == "undo of init"


@pytest.mark.simulated
@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize("failures", [1, FOR_GOOD], ids=["once", "for good"])
def test_so_is_a_narrowing_that_is_refitted_on_data(failures):
    """It makes hundreds of allocations, so some from the last one back stand for the others."""
    bench, start = trained_bench(data=(X, Y)), simulator.settings.allocations
    narrow(bench)
    total, wanted = simulator.settings.allocations - start, values(bench)
    before, refusals = whole(bench := trained_bench(data=(X, Y))), 0
    for number in range(total, 0, -31):
        try:
            with simulator.failing(number, failures):
                narrow(bench)
        except wb.TableError as error:
            refusals += 1
            assert (error.code, whole(bench)) == ("out_of_memory", before), number  # noqa: PT017
        else:
            assert values(bench) == wanted, number
            before = whole(bench := trained_bench(data=(X, Y)))
    assert refusals > total / 40


class Gated(nn.ReLU):
    def forward(self, x):
        return super().forward(x) if x.isfinite().all() else x


@pytest.mark.simulated
@pytest.mark.usefixtures("_quick")
def test_a_pass_that_runs_out_is_not_taken_for_a_fault_of_the_model(show):
    model = nn.Sequential(nn.Linear(4, 6), Gated(), nn.Linear(6, 4)).to(GPU)
    bench, before = wb.Workbench(model, X, data=(X, Y)), fingerprint(model)
    for work in (
        lambda: wb.shapes(model, X),
        lambda: wb.parity(model, X, device=GPU),
        lambda: bench.sensitivity(progress=False),
        lambda: bench.set("0", out_features=9),
        lambda: wb.weights(model),
    ):
        for number in (2, 4, 6):
            with simulator.failing(number), pytest.raises(wb.TableError) as caught:
                work()
            assert (caught.value.code, fingerprint(model)) == ("out_of_memory", before)
    pytest.importorskip("anywidget")
    view = show(model, X)
    with simulator.failing(1, FOR_GOOD):
        view.screen.updates.refresh()
    assert "ran out of memory" in view.screen.panels.status._totals.value


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["widen", "init", "move"])
def test_a_failed_change_frees_what_it_took_while_its_error_lives(name):
    make, change = CHANGES[name]
    bench = make()
    while gc.collect():
        pass
    before = used()
    with simulator.failing(4, FOR_GOOD), pytest.raises(wb.TableError) as caught:
        change(bench)
    assert (used(), caught.value.facts) == (before, {"largest_batch": None})


@pytest.mark.simulated
@pytest.mark.usefixtures("_quick")
def test_a_failed_move_leaves_what_a_module_notes_of_its_device():
    class Noting(nn.Linear):
        def to(self, device):
            self.device = device
            return super().to(device)

    bench = wb.Workbench(Noting(2, 2).to("sim:0"))
    with simulator.failing(2, FOR_GOOD), pytest.raises(wb.TableError, match="memory"):
        bench.to("sim:1")
    assert bench.model.device == str(bench.model.weight.device) == "sim:0"


@pytest.mark.simulated
@pytest.mark.usefixtures("_quick")
def test_a_failed_move_leaves_tied_recurrent_and_lazy_rows_and_each_on_its_device():
    model = nn.ModuleList([nn.LazyLinear(2), nn.LSTM(4, 2), Tied().to("sim:0")])
    model[1](X)[0].sum().backward()
    bench, before = wb.Workbench(model), fingerprint(model[1:])[2]
    for number in range(1, 10):
        with simulator.failing(number, FOR_GOOD), pytest.raises(wb.TableError, match="memory"):
            bench.to("sim:1")
        assert fingerprint(model[1:])[2] == before
        assert [str(p.device) for p in model.parameters()] == ["cpu"] * 6 + ["sim:0"]
    assert model[1](X)[0].is_cpu


def fit(bench, batches=1, **settings):
    return bench.fit(data=DataLoader([(X, Y)] * batches, None), progress=False, **settings)


def in_update(optimizer, step, start):
    """Calls `start` as the update of that number begins. The first is 0."""
    steps = count()
    return optimizer.register_step_pre_hook(lambda *_: start() if next(steps) == step else None)


@pytest.mark.simulated
@pytest.mark.usefixtures("_quick")
@pytest.mark.filterwarnings("ignore:wb.watch")
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("has_state", [False, True])
def test_an_update_is_taken_back_whichever_allocation_fails(has_state, foreach):
    bench = trained_bench()
    groups = [{"params": row.parameters()} for row in (bench.model[:2], bench.model[2:])]
    bench.optimizer = torch.optim.AdamW(groups, foreach=foreach)
    if has_state:
        step(bench)
    before = values(bench)
    for number in count(1, 3):
        with ExitStack() as stack:
            stack.enter_context(in_update(bench.optimizer, 0, partial(fail_from, number, stack)))
            try:
                fit(bench, every=1000)
            except torch.OutOfMemoryError as error:
                assert "as much with any batch" in " ".join(error.__notes__)  # noqa: PT017
            else:
                break
        assert values(bench) == before, number
    assert number > 6


def fail_from(number, stack):
    stack.enter_context(simulator.failing(number, FOR_GOOD))


@pytest.mark.simulated
@pytest.mark.usefixtures("_quick")
def test_so_is_a_later_one_once_other_work_has_filled_the_device(monkeypatch):
    fit(plain := trained_bench(), 3)
    bench, copies, steps = trained_bench(), [], count()
    back_up = update_backup.Backup
    monkeypatch.setattr(update_backup, "Backup", lambda *a: copies.append(a[2]) or back_up(*a))

    def break_off():
        bench.model[0].weight.data.add_(1)
        raise torch.OutOfMemoryError

    def free(device):
        return 10**9 if next(steps) < 3 else 100

    monkeypatch.setattr(update_backup, "free_memory", free)
    with in_update(bench.optimizer, 3, break_off), pytest.raises(torch.OutOfMemoryError):
        fit(bench, 5)
    assert (values(bench), copies) == (values(plain), [0, 3])


WIDTH = 1024
PASSES = {
    "capture": lambda model, x, y: wb.capture(model, x, target=y),
    "run_batch": lambda model, x, y: wb.Workbench(model, x, target=y).run_batch(),
    "profile": lambda model, x, y: wb.profile(model, x, target=y, optimizer="adamw"),
    "diagnose": lambda model, x, y: wb.diagnose(model, (x, y), batch_size=len(x), steps=2),
    "evaluate": lambda model, x, y: wb.Workbench(model).evaluate(
        (x, y), batch_size=len(x), progress=False
    ),
    "fit": lambda model, x, y: wb.fit(model, (x, y), batch_size=len(x), progress=False),
}


@pytest.fixture
def oversized():
    """A model, and a batch whose first output takes two thirds of the GPU's free memory."""
    model = nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4)).to(GPU)
    gc.collect()
    with simulator.configured(capacity=used() + 2**21) if GPU == "sim" else nullcontext():
        size = free_memory(model[0].weight.device) // (6 * WIDTH)
        yield model, torch.randn(size, 4), torch.arange(size) % 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", PASSES)
def test_a_pass_names_a_batch_that_does_fit(name, oversized):
    model, x, y = oversized
    PASSES[name](model, x[:4], y[:4])  # CUDA's libraries keep a workspace from their first call.
    before, taken = fingerprint(model), used()
    with pytest.raises((wb.TableError, torch.OutOfMemoryError)) as caught:
        PASSES[name](model, x, y)
    error = caught.value
    size = error.largest_batch if name == "fit" else error.facts["largest_batch"]
    said = " ".join(error.__notes__) if name == "fit" else str(error)
    assert f"A batch of {size:,} should fit, and this one has {len(x):,}." in said
    assert fingerprint(model) == before
    assert used() - taken < 2 * x.nbytes + y.nbytes
    assert size > len(x) / 30
    PASSES[name](model, x[:size], y[:size])


@pytest.mark.simulated
@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize("name", ["capture", "evaluate", "gradcheck", "compare"])
def test_a_pass_leaves_the_model_wherever_it_stops(name):
    bench = trained_bench()
    work = PASSES | {
        "gradcheck": lambda model, x, y: wb.gradcheck(model, x),
        "compare": lambda model, x, y: wb.compare(model, model, x),
    }
    before = whole(bench)
    for number in range(1, 36, 2):
        with simulator.failing(number, FOR_GOOD), pytest.raises(wb.TableError) as caught:
            work[name](bench.model, X, Y)
        assert (caught.value.code, whole(bench)) == ("out_of_memory", before), number


@pytest.mark.gpu
def test_the_screen_says_which_batch_fits(oversized, show):
    pytest.importorskip("anywidget")
    model, x, y = oversized
    view = show(model, x, data=DataLoader(TensorDataset(x, y), len(x)))
    view.screen.commands.run("run")
    assert f"should fit, and this one has {len(x):,}." in view.status
    view.screen.commands.run("train")
    until(lambda: view.bench._session.view.training.progress.error)
    assert "should fit" in view.bench._session.view.training.progress.error


@pytest.mark.simulated
def test_an_error_of_another_kind_stays_what_it_is_inside_a_handler():
    try:
        with simulator.failing(1):
            X.to("sim")
    except RuntimeError:
        with pytest.raises(wb.TableError) as caught:
            wb.capture(nn.Linear(3, 3).to("sim"), X)
    assert caught.value.code == "forward_failed"
