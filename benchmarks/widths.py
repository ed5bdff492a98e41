"""How many of 200 seeded edits of ±8 to an output width succeed, and why the others are refused.

Run `python -m benchmarks.widths` from the checkout.
"""

import workbench as wb
from tests.support.sample import EDITS, sampled_models
from tests.support.zoo import FULL_SIZE, outputs


def main():
    refused = moved = redirected = 0
    for name, model, inputs, edits in sampled_models(FULL_SIZE):
        bench = wb.Workbench(model, inputs)
        for path, option, width in edits:
            try:
                report = bench.set(path, **{option: width})
            except wb.TableError as error:
                refused += 1
                print(f"{name}: {error}")
                old = getattr(model.get_submodule(path), option)
                for nearest in [size for size in error.facts.get("nearest", ()) if size != old][:1]:
                    bench.set(path, **{option: nearest})
                    outputs(model, inputs)
                    redirected += 1
                    bench.undo()
            else:
                outputs(model, inputs)
                moved += any("route" in note for note in report.notes)
                bench.undo()
    print(f"{EDITS - refused} of {EDITS} succeed. In {moved}, not all units keep their route.")
    print(f"{redirected} of the {refused} refusals name another size, which then succeeds.")


if __name__ == "__main__":
    main()
