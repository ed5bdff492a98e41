// Builds the widgets' views into the Python package, with the licences of what they bundle.
import { copyFile } from "node:fs/promises";
import { build } from "esbuild";

const outdir = "../workbench/widgets/static";

await build({
  entryPoints: {
    sharedBundle: "src/sharedBundle.ts",
    grid: "src/grid/index.ts",
    charts: "src/charts/index.ts",
    code: "src/code/index.ts",
    indicator: "src/indicator.ts",
    kernelBanner: "src/kernelBanner.ts",
    tabs: "src/tabs.ts",
    still: "src/still.ts",
    tabButton: "src/tabButton.ts",
    screen: "src/screen.css",
  },
  outdir,
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  // Otherwise plotly would register with an AMD loader on the page instead of exporting itself.
  define: { define: "undefined" },
});
await copyFile("node_modules/ag-grid-community/LICENSE.txt", `${outdir}/LICENSE-ag-grid.txt`);
await copyFile("node_modules/plotly.js-cartesian-dist-min/LICENSE", `${outdir}/LICENSE-plotly.txt`);
