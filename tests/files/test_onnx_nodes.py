"""ONNX's own node tests, through file, table and build, and back to a file."""

import re
from collections import defaultdict
from functools import cache

import pytest
import torch

onnx = pytest.importorskip("onnx")

import workbench as wb  # noqa: E402
from tests.support.devices import GPU, outputs_on  # noqa: E402
from tests.support.onnx_cases import (  # noqa: E402
    CATALOGUE,
    all_cases,
    built,
    has_ordinary_types,
    is_covered,
    listed,
    nodes_in,
    to_torch,
)
from workbench.catalog.registry import KINDS, kind_of  # noqa: E402
from workbench.files.onnx import read  # noqa: E402
from workbench.model.nested import shape_of  # noqa: E402

# docs/reference/onnx.md says why.
FAILING = (
    r"attention_4d_causal_fp16_expanded",
    r"dft_inverse",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)
FUNCTIONS = ("attention_3d_gqa", "attention_4d_causal", "mish", "group_normalization_example")
FUNCTIONS += ("rms_normalization_2d_axis0", "swish", "sce_mean_weight", "rotary_embedding", "celu")
FUNCTIONS += ("geglu",)


def is_random(model):
    return not all(kind_of(type(module)).deterministic for module in model.modules())


def computation(proto):
    """All that decides a file's outputs. One that agrees in this need not run again."""
    graph, opsets = proto.graph, {opset.domain: opset.version for opset in proto.opset_import}
    nodes = [
        (n.op_type, n.domain, n.input, n.output, {a.name: a for a in n.attribute})
        for n in graph.node
    ]
    names = [[value.name for value in side] for side in (graph.input, graph.output)]
    return nodes, names, graph.initializer, opsets.get("")


def form(node):
    """What decides how a node's row is spelt in a table."""
    attributes = ((a.name, a.type, a.s, a.t.data_type, len(a.t.dims)) for a in node.attribute)
    return node.op_type, tuple(map(bool, node.input)), len(node.output), *attributes


def check(case, folder, *, through_table=True):
    onnx.save(case.model, file := folder / "model.onnx")
    model = wb.build(wb.load(file)) if through_table else read(file)
    for inputs, outputs in case.data_sets:
        found, expected = listed(model(*to_torch(list(inputs)))), to_torch(list(outputs))
        # ONNX's own runner allows bfloat16 two steps.
        is_brief = getattr(expected[0], "dtype", None) is torch.bfloat16
        if is_random(model) and re.search("bernoulli|training_dropout(?!_zero)", case.name):
            assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in expected]
        else:
            rtol = 2**-6 if is_brief else case.rtol
            torch.testing.assert_close(found, expected, rtol=rtol, atol=case.atol, equal_nan=True)
    if not is_random(model):  # Later calls take a quicker way, and without gradients another.
        for mode in (torch.enable_grad, torch.no_grad, torch.no_grad)[: 3 if through_table else 1]:
            with mode():
                again = listed(model(*to_torch(list(inputs))))
            torch.testing.assert_close(again, found, equal_nan=True)
    wb.save(model, folder / "again.onnx")
    again = onnx.load(folder / "again.onnx")
    wiring = [
        [
            (n.op_type, [*filter(None, n.input)], [*filter(None, n.output)])
            for n in nodes_in(m.graph)
        ]
        for m in (again, case.model)
    ]
    assert sorted(wiring[0]) == sorted(wiring[1])
    if not is_random(model) and computation(again) != computation(case.model):
        rebuilt = read(folder / "again.onnx")
        torch.testing.assert_close(listed(rebuilt(*to_torch(list(inputs)))), found, equal_nan=True)


def test_the_node_cases_pass(scratch):
    covered, failed = [case for case in all_cases().values() if is_covered(case)], {}
    seen = set()
    for case in covered:
        # Building twice takes most of the time, and many cases differ only in their numbers.
        forms = {form(node) for node in nodes_in(case.model.graph)}
        try:
            check(case, scratch, through_table=not forms <= seen)
            seen |= forms
        except (AssertionError, wb.TableError) as error:
            failed[case.name] = str(error)[:300]
    print(f"{len(covered) - len(failed)} of {len(covered)} pass")
    assert {n: why for n, why in failed.items() if not re.search("|".join(FAILING), n)} == {}
    assert len(covered) - len(failed) >= 1537


def test_a_cast_that_does_not_saturate_gives_nan(scratch):
    case = all_cases()["test_cast_no_saturate_FLOAT_to_FLOAT8E4M3FN"]
    (x,), (expected,) = (to_torch(list(side)) for side in case.data_sets[0])
    found = built(case.model, scratch)(x)
    torch.testing.assert_close(found.float(), expected.float(), equal_nan=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operator_that_we_lack_runs_by_its_function_and_is_written_back_whole(name, scratch):
    case = all_cases()[f"test_{name}"]
    check(case, scratch)
    assert list(wb.load(scratch / "model.onnx")["module"][:2]) == ["graph", "graph"]


def test_every_operator_of_the_catalogue_is_a_kind():
    names = [*CATALOGUE["standard"], "Constant", *CATALOGUE["fused"]]
    assert {f"onnx.{name}" for name in names} <= set(wb.kinds().index)
    for name in (name for name, kind in KINDS.items() if kind.family == "onnx"):
        table = wb.table(wb.build([(0, name.lower(), "", dict(KINDS[name].example))]))
        assert table.loc["", ["module", "options"]].tolist() == [name, KINDS[name].example]


@cache
def small_cases():
    """A few for each operator, spread over its cases."""
    by_kind = defaultdict(list)
    for case in all_cases().values():
        (node, *others), inputs = case.model.graph.node, case.data_sets[0][0]
        is_small = sum(getattr(x, "size", 0) for x in inputs) < 2000
        is_known = not node.domain and f"onnx.{node.op_type}" in KINDS
        if is_known and is_small and not others and inputs and has_ordinary_types(case):
            by_kind[node.op_type].append(case)
    return [case for cases in by_kind.values() for case in cases[:: len(cases) // 2 or 1]]


@pytest.mark.gpu
def test_each_operator_gives_on_a_gpu_what_it_gives_on_the_cpu(scratch):
    cases = (case for case in small_cases() if "bitcast" not in case.name)
    for case in {case.model.graph.node[0].op_type: case for case in cases}.values():
        model, example = built(case.model, scratch), tuple(to_torch(list(case.data_sets[0][0])))
        assert "fail" not in set(wb.parity(model, example, device=GPU)["status"]), case.name


def test_operators_pass_the_shape_gradient_and_parity_checks(scratch):
    faults, with_gradients = {}, set()
    # The gradient check runs in float64, whose bits are not those that a BitCast expects.
    for case in (case for case in small_cases() if "bitcast" not in case.name):
        model = built(case.model, scratch)
        example = tuple(to_torch(list(case.data_sets[0][0])))
        kind, row = kind_of(type(model[0])), next(iter(model._modules))
        gradients = wb.gradcheck(model, example)
        assert kind.differentiable or gradients.at[row, "status"] == "skip"
        with_gradients.update([kind.name] * (gradients.at[row, "status"] == "pass"))
        for found in (gradients, wb.parity(model, example, device="cpu")):
            if failed := [reason for status, _, reason in found.to_numpy() if status == "fail"]:
                faults[case.name] = failed[0]
        assert wb.shapes(model, example).at["", "output"] == shape_of(
            to_torch(list(case.data_sets[0][1]))
        ), case.name
    assert faults == {}
    assert len(with_gradients) > 85


def test_generated_source_runs_each_operator_without_workbench(scratch):
    """All the cases are rows of one model, since two functions of one name would clash there."""
    cases = [*small_cases(), *(all_cases()[f"test_{name}"] for name in ("if", "loop13_seq"))]
    models = torch.nn.ModuleList()
    for case in cases:
        onnx.save(case.model, file := scratch / "model.onnx")
        models.append(read(file))
    source, names = wb.to_python(models), {}
    exec(source, names)
    assert "workbench" not in source
    defined = re.findall(r"^(?:def |class )?(\w+)(?: =|[(:])", source, re.MULTILINE)
    assert len(defined) == len(set(defined))
    copies = names["build"]()
    copies.load_state_dict(models.state_dict())
    for case, model, copy in zip(cases, models, copies, strict=True):
        if not is_random(model):
            inputs = to_torch(list(case.data_sets[0][0]))
            torch.testing.assert_close(copy(*inputs), model(*inputs), equal_nan=True, msg=case.name)


@pytest.mark.simulated
def test_each_operator_runs_without_float64_on_the_device(scratch, like_mps):
    for case in small_cases():
        model, inputs = built(case.model, scratch), to_torch(list(case.data_sets[0][0]))
        if not is_random(model):
            expected = listed(model(*inputs))
            found = listed(outputs_on(like_mps, model, inputs))
            torch.testing.assert_close(
                found, expected, equal_nan=True, check_device=False, msg=case.name
            )
