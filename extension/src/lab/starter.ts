/** The cells of the notebook that the launcher's Workbench card opens. */

const INTRODUCTION = `# Workbench

Type in a cell of the grid to change the model, then press **Run batch**. \`bench.model\` is an
ordinary \`nn.Module\`. To open a model of your own: \`wb.Workbench(model, example)\`.`;

const CODE = `import torch
import workbench as wb

rows = [
    (0, "sequential"),
    (1, "conv2d", "conv", "3, 16, kernel_size=3, padding=1"),
    (1, "relu", "act"),
    (1, "maxpool2d", "pool", "2"),
    (1, "flatten", "flatten"),
    (1, "linear", "head", "1024, 10"),
]
bench = wb.Workbench(rows, torch.randn(8, 3, 16, 16))
bench`;

export const STARTER_CELLS = [
  { cell_type: "markdown", source: INTRODUCTION },
  { cell_type: "code", source: CODE, metadata: { trusted: true } },
];
