"""Grad-CAM, against hooks and autograd."""

import copy
import json
import pickle

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.analysis.test_attention import Forward, assert_heads, outputs_of, swin, vit
from tests.support.models import cnn, fingerprint, images, mlp


def plain_cam(model, x, path, sample, score, fold=lambda channels: channels):
    activation, output = outputs_of(copy.deepcopy(model), path, x)
    (gradient,) = torch.autograd.grad(score(output), activation)
    activation, gradient = fold(activation[sample]), fold(gradient[sample])
    weights = gradient.mean(tuple(range(1, gradient.ndim)), keepdim=True)
    return torch.atleast_2d((weights * activation).sum(0).relu().detach())


def assert_cam(figure, expected, subject):
    assert expected.max() > 0
    shown = torch.tensor(figure.data[0].z)
    torch.testing.assert_close(shown, expected, rtol=1e-4, atol=1e-4 * expected.max().item())
    assert figure.layout.title.text.endswith(f": evidence for {subject}")


LABELS = torch.tensor([1, 7, 3, 3, 0])


@pytest.mark.parametrize(
    ("settings", "score", "subject"),
    [
        ({"target": LABELS}, lambda y: y[1, 7], "class 7 (target)"),
        ({"target": F.one_hot(LABELS, 10).float()}, lambda y: y[1, 7], "class 7 (target)"),
        ({"loss": lambda y: y[:, 3].sum()}, lambda y: y[:, 3].sum(), "class 3"),
        (
            {"loss": lambda y: y.square().sum()},
            lambda y: y.square().sum(),
            "a higher value of your function",
        ),
        (
            {"loss": lambda y: F.cross_entropy(y, LABELS)},
            lambda y: -F.cross_entropy(y, LABELS),
            "a lower loss",
        ),
        ({"target": torch.ones(5, 10)}, lambda y: -(y - 1).square().mean(), "a lower loss"),
    ],
)
def test_whose_evidence_grad_cam_shows(settings, score, subject):
    model, x = cnn(), images()
    figure = wb.capture(model, x, **settings).grad_cam("features.0", 1)
    assert_cam(figure, plain_cam(model, x, "features.0", 1, score), subject)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_the_score_is_the_predicted_or_the_chosen_logit(last):
    model, x = cnn(), images()
    capture, best = wb.capture(nn.Sequential(model, last), x), model(x)[2].argmax().item()
    expected = plain_cam(model, x, "features.0", 2, lambda y: y[2, best])
    assert_cam(capture.grad_cam("0.features.0", 2), expected, f"class {best} (predicted)")
    expected = plain_cam(model, x, "features", 2, lambda y: y[2, 4])
    assert_cam(capture.grad_cam("0.features", 2, target=4), expected, "class 4")


def test_a_1d_convolution_with_one_output_for_two_classes():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(40, 1))
    x = torch.randn(2, 2, 12)
    capture = wb.capture(model, x, target=[1, 0])
    for sample, score in enumerate([lambda y: y[0, 0], lambda y: -y[1, 0]]):
        expected = plain_cam(model, x, "1", sample, score)
        assert_cam(capture.grad_cam("1", sample), expected, f"class {1 - sample} (target)")


def convnext():
    sizes = {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8), "conv_mlp": False, "ls_init_value": 1.0}
    return timm.create_model("convnext_atto", num_classes=5, **sizes)


@pytest.mark.parametrize(
    ("make", "path", "fold"),
    [
        (lambda: vit(reg_tokens=4), "blocks.1.norm1", lambda t: t[5:].T.reshape(-1, 4, 6)),
        (vit, "blocks.0", lambda t: t[1:].T.reshape(-1, 4, 6)),
        (swin, "layers.0", lambda t: t.permute(2, 0, 1)),
        (convnext, "stages.0.blocks.0.mlp", lambda t: t.permute(2, 0, 1)),
        (convnext, "stages.0", lambda t: t),
    ],
)
def test_tokens_and_channels_last_lie_over_the_picture(make, path, fold):
    model, x = make(), torch.randn(2, 3, 32, 48)
    figure = wb.capture(model, x, target=[0, 2]).grad_cam(path, 1)
    assert_cam(figure, plain_cam(model, x, path, 1, lambda y: y[1, 2], fold), "class 2 (target)")
    heat, picture = figure.data
    assert (heat.dy * heat.z.shape[0], heat.dx * heat.z.shape[1]) == (32, 48)
    assert np.corrcoef(np.array(picture.z)[..., 0].ravel(), x[1].mean(0).ravel())[0, 1] > 0.999


def test_grad_cam_is_of_the_model_as_it_was_and_changes_nothing():
    model, x, seen = cnn(), images(), []
    model.features.append(nn.Dropout())
    model.features[0] = nn.utils.parametrizations.spectral_norm(model.features[0])
    torch.manual_seed(3)
    expected = plain_cam(model, x, "features", 1, lambda y: y[1, 7])
    model.head.register_forward_hook(lambda *_: seen.append(1))
    torch.manual_seed(3)
    capture = wb.capture(model, x, target=LABELS)

    model.eval().head.weight.data.neg_()
    del model.features[2]
    x.normal_()
    before, state = fingerprint(model), torch.get_rng_state()

    assert_cam(capture.grad_cam("features", 1), expected, "class 7 (target)")
    assert (fingerprint(model), seen) == (before, [1])
    assert torch.equal(state, torch.get_rng_state())


def test_grad_cam_says_why_not():
    capture = wb.capture(cnn(), images())
    for path, settings, message in [
        ("head", {}, "output is 5×10"),
        ("features", {"sample": 5}, "no sample 5"),
        ("features", {"target": 10}, "no class 10"),
    ]:
        with pytest.raises(wb.TableError, match=message):
            capture.grad_cam(path, **settings)
    with pytest.raises(wb.TableError, match="output is 2×3×6"):
        wb.capture(mlp(), torch.randn(2, 3, 4)).grad_cam("0")
    with pytest.raises(wb.TableError, match=r"no class to explain.*target="):
        wb.capture(cnn().features, images()).grad_cam("0")
    with pytest.raises(wb.TableError, match="No gradient"):
        wb.capture(cnn(), images(), loss=lambda y: y.detach().sum()).grad_cam("features")


def test_a_capture_pickles_without_its_model():
    x = torch.randn(1, 40, 2)
    capture = wb.capture(Forward(lambda _, x: (x @ x.mT / 2).softmax(-1) @ x), x)
    assert_heads(pickle.loads(pickle.dumps(capture)).attention(""), (x @ x.mT / 2).softmax(-1))
    with pytest.raises(wb.TableError, match="no model"):
        copy.deepcopy(wb.capture(cnn(), images())).grad_cam("features")


def test_the_inspector_shows_each_where_it_suits():
    bench = wb.Workbench(vit(), torch.randn(2, 3, 32, 48))
    bench._repr_mimebundle_()
    bench.run_batch()
    screen = bench._screen
    keys = {record["path"]: key for key, record in screen.panels.grid._records.items()}
    for path, expected in [("blocks.0", [1, 1]), ("patch_embed", [0, 1]), ("head", [0, 0])]:
        screen.messages.receive({"type": "select", "keys": [keys[path]], "view": "v"})
        shown = [json.loads(each)["layout"] for each in screen.panels.inspector._chart.figures]
        shown = "".join(layout["title"]["text"] for layout in shown)
        assert [shown.count("Attention"), shown.count("Grad-CAM")] == expected


def test_row_names_stay_text():
    model = nn.Sequential()
    model.add_module("<b>$x$", nn.TransformerEncoderLayer(4, 2, 4))
    title = wb.capture(model, torch.randn(3, 2, 4)).attention("").layout.title.text
    assert "&lt;b&gt;&#36;x&#36;" in title
