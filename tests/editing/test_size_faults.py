"""Sizes that cannot be right, and inputs whose axes are at fault."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.models import Net, cnn, fingerprint, images
from tests.support.view import View
from workbench.editing.report import Report

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")


@pytest.mark.parametrize(
    ("layers", "shape", "missing"),
    [
        ([nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Linear(144, 2)], (5, 1, 8, 8), "flatten"),
        ([nn.AdaptiveAvgPool2d(1), nn.Dropout(), nn.Linear(4, 2)], (5, 4, 8, 8), "flatten"),
        ([nn.Conv2d(1, 4, 3), nn.BatchNorm1d(144)], (5, 1, 8, 8), "flatten"),
        ([nn.Linear(3, 4), nn.Linear(28, 2)], (5, 7, 3), "flatten"),
        ([nn.Conv2d(1, 4, 3), nn.Conv1d(4, 2, 3)], (5, 1, 8, 8), "flatten"),
        ([nn.Conv2d(3, 4, 3)], (5, 8, 8, 3), "permute"),
        ([nn.Conv2d(1, 4, 3), nn.LayerNorm(4)], (5, 1, 8, 8), "permute"),
        ([nn.Linear(3, 4), nn.Conv1d(4, 2, 3)], (5, 7, 3), "permute"),
        ([nn.Conv1d(3, 4, 1), nn.GRU(4, 2, batch_first=True)], (5, 3, 7), "permute"),
        ([nn.Conv2d(1, 4, 3)], (5, 8, 8), "unsqueeze"),
        ([nn.Conv1d(4, 2, 3)], (5, 1, 4, 8), "squeeze"),
        ([nn.Linear(3, 64), nn.ConvTranspose2d(4, 1, 3)], (5, 3), "unflatten"),
    ],
)
def test_wrongly_arranged_axes_get_the_missing_row_and_keep_the_weights(layers, shape, missing):
    model, x = nn.Sequential(*layers), torch.randn(shape)
    weights = list(model.parameters())
    view = View(model, x)
    [row] = [row for row in view.rows.values() if row["problem"]]
    assert f"{missing} is missing" in row["problem"]
    assert row["fix"] == f"Insert {missing}"

    assert view.perform("fix") is None

    model(x)
    assert list(map(id, model.parameters())) == list(map(id, weights))
    view.bench.close()


def test_a_feature_map_needs_a_flatten_even_if_the_size_is_wrong_too():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Linear(100, 2))
    problem = wb.shapes(model, images()).at["2", "problem"]
    assert problem.endswith("Insert flatten before it, which gives 5×144.")


def test_features_on_the_right_axis_have_the_wrong_size_whatever_the_other_axes_have():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(7, 2))
    assert wb.shapes(model, torch.ones(5, 7, 3)).at["2", "problem"].endswith("in_features=4.")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("conv2d", "1, 0, 3"),
        ("conv2d", "1, 4, (3, 0)"),
        ("conv2d", "1, 4, 3, stride=0"),
        ("linear", "-1, 4"),
        ("embed", "0, 4"),
        ("adaptavg2d", "0"),
        ("reshape", "-1, 0"),
        ("upsample", "scale_factor=0"),
        ("encoder", "{'d_model': 4, 'nhead': 2, 'dim_feedforward': 0}, 2"),
    ],
)
def test_an_empty_size_is_refused_in_a_table_a_typed_file_and_an_edit(kind, options, tmp_path):
    file = tmp_path / "typed.csv"
    file.write_text(f'depth,module,name,options\n0,{kind},,"{options}"\n')
    bench = wb.Workbench(cnn())
    for road in (
        lambda: wb.build([(0, kind, "", options)]),
        lambda: wb.load(file),
        lambda: bench.insert(kind, options),
    ):
        with pytest.raises(wb.TableError, match="must be positive"):
            road()


@pytest.mark.parametrize("follow", [True, False])
def test_a_width_cannot_be_set_to_zero(follow):
    bench = wb.Workbench(model := cnn(), images())
    before = fingerprint(model)
    with pytest.raises(wb.TableError, match="out_channels must be positive, not 0"):
        bench.set("features.0", out_channels=0, follow=follow)
    assert fingerprint(model) == before


@pytest.mark.parametrize("suffix", [".csv", ".safetensors"])
def test_a_model_that_has_an_empty_size_is_edited_saved_and_opened(suffix, tmp_path):
    model = nn.Sequential(nn.Linear(4, 0), nn.TransformerEncoderLayer(4, 2, 0))
    bench = wb.Workbench(model)
    bench.set("0", bias=False)
    bench.duplicate("1")
    wb.save(model, file := tmp_path / f"empty{suffix}")
    assert repr(wb.build(wb.load(file))) == repr(wb.build(wb.table(model))) == repr(model)
    wb.load(file, into=model)


def test_only_a_saved_empty_size_opens_in_todays_format_and_any_in_the_first(tmp_path):
    wb.save(nn.Linear(4, 3), file := tmp_path / "edited.csv")
    file.write_text(text := file.read_text().replace("out_features=3", "out_features=0"))
    with pytest.raises(wb.TableError, match="must be positive"):
        wb.load(file)
    file.write_text(text.replace("@format=2", "@format=1"))
    assert wb.build(wb.load(file)).out_features == 0


def test_a_report_prints_dotted_names_plainly():
    report = Report("Done.", followed={"": {"config.n_layer": 5, "depth": 5}})
    assert repr(report) == "Done. Followed: root (config.n_layer=5, depth=5)."


def looping(layers):
    def forward(m, x):
        x = m.stem(x)
        for layer in m.layers:
            x = layer(x)
        return x

    return Net(forward, stem=nn.Linear(4, 4), layers=nn.ModuleList(layers))


def test_a_lists_layers_after_a_failure_keep_the_widths_that_are_their_own():
    sizes = (4, 4, 5, 4)
    model = looping([part for size in sizes for part in (nn.Linear(size, 4), nn.LayerNorm(4))])

    report = wb.Workbench(model, torch.ones(2, 4)).set("layers.0", out_features=7)

    assert list(report.followed) == ["layers.1", "layers.2"]


def test_a_lists_layers_after_a_failure_follow_a_stream_that_runs_through_all():
    def block(inner):
        return Net(lambda m, x: x + m.down(m.up(x)), up=nn.Linear(4, 6), down=nn.Linear(inner, 4))

    model = looping([block(6), block(5), block(6)])

    wb.Workbench(model, torch.ones(2, 4)).set("stem", out_features=7)

    assert model.layers[2](torch.ones(2, 7)).shape == (2, 7)
