// Bundles the unit tests with esbuild, and runs them with Node's test runner.
import { spawnSync } from "node:child_process";
import { readdirSync, rmSync } from "node:fs";
import process from "node:process";
import { buildSync } from "esbuild";

const outdir = "lib/test";

rmSync(outdir, { recursive: true, force: true });
buildSync({
  entryPoints: ["test/*.test.ts"],
  outdir,
  bundle: true,
  platform: "node",
  sourcemap: "inline",
});
const files = readdirSync(outdir).map((name) => `${outdir}/${name}`);
const options = ["--enable-source-maps", "--test", ...files];
process.exitCode = spawnSync(process.execPath, options, { stdio: "inherit" }).status ?? 1;
