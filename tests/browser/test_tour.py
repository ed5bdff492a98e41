"""The tour, as a new user meets it."""

from playwright.sync_api import expect

TYPED_TABLE, TRAINING, RESNET = (1, 3), (5,), (13,)


def test_edit_a_cell_run_a_batch_and_see_the_charts(lab):
    lab.open("tour.ipynb")
    lab.run_cells(*TYPED_TABLE, *TRAINING)
    bench = lab.bench()
    lab.python(run="weight = bench.model.head.weight; values = weight.clone()")

    bench.type("act1", "module", "relu")

    expect(bench.status).to_contain_text('Replaced row "features.act1" with relu')
    assert lab.python("type(bench.model.features.act1).__name__") == "ReLU"
    assert lab.python("bench.model.head.weight is weight and torch.equal(weight, values)")
    expect(bench.overview).to_contain_text("From before the last change")

    bench.run_batch()

    expect(bench.overview.locator(".scatterlayer .trace").first.locator(".point")).to_have_count(9)
    expect(bench.screen.locator(".wb-bars")).to_have_count(9)
    expect(bench.screen.locator(".wb-level")).to_have_count(9)
    size = lab.python("bench.run_batch().gradients['head'].square().mean().sqrt().item()")
    assert float(bench.cell("head", "gradient").inner_text().split()[0]) == float(f"{size:.1e}")
    bench.click("Activations")
    expect(bench.overview.locator(".boxlayer path.box")).to_have_count(9)

    bench.cell("conv2", "name").click()
    titles = [
        "Activations",
        "Gradients",
        "weight:",
        "weight gradient",
        "Grad-CAM",
        "Feature maps",
        "Their gradients",
        "Filters",
        "Input saliency",
    ]
    expect(bench.inspector.locator(".gtitle")).to_contain_text(titles)
    expect(bench.inspector.locator(".heatmaplayer image")).to_have_count(5)

    lab.run_cells(*RESNET)
    resnet = lab.bench(1)
    resnet.run_batch()
    resnet.cell("conv1", "name").first.click()
    expect(resnet.inspector.locator(".imagelayer image").first).to_be_visible()
    expect(resnet.cell("maxpool", "output")).to_have_text("8×64×16×16")

    for width in (470, 900):
        resnet.screen.evaluate("(screen, width) => screen.style.width = `${width}px`", width)
        last_column = resnet.cell("maxpool", "gradient")
        resnet.screen.locator(".wb-grid").scroll_into_view_if_needed()
        expect(last_column).to_be_in_viewport(ratio=0.99)
        kinds = resnet.screen.locator('[col-id="module"] .wb-text')
        assert kinds.evaluate_all("all => all.every(kind => kind.scrollWidth <= kind.clientWidth)")
    assert last_column.bounding_box()["x"] < resnet.inspector.bounding_box()["x"]

    resnet.screen.evaluate("screen => screen.style.width = '1200px'")
    resnet.click("Shapes")
    headers = resnet.screen.locator(".ag-header-cell")
    expect(resnet.cell("maxpool", "input")).to_have_text("8×64×32×32")
    expect(resnet.cell("maxpool", "gradient")).to_have_count(0)
    expect(resnet.cell("maxpool", "memory")).to_be_in_viewport(ratio=0.99)
    assert resnet.cell("maxpool", "options").bounding_box()["width"] > 80
    resnet.screen.evaluate("screen => screen.style.width = '1700px'")
    expect(headers).to_have_count(12)
    expect(resnet.screen.get_by_role("button", name="Shapes")).to_be_hidden()
