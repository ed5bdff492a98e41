"""How many of 200 seeded edits of ±8 to an output width succeed, and why the others are refused.

Run `python -m benchmarks.widths` from the checkout.
"""

import workbench as wb
from tests.support.sample import EDITS, sampled_models
from tests.support.zoo import FULL_SIZE, outputs


def main():
    refused = moved = 0
    for name, model, inputs, edits in sampled_models(FULL_SIZE):
        bench = wb.Workbench(model, inputs)
        for path, option, width in edits:
            try:
                report = bench.set(path, **{option: width})
            except wb.TableError as error:
                refused += 1
                print(f"{name}: {error}")
            else:
                outputs(model, inputs)
                moved += any("route" in note for note in report.notes)
                bench.undo()
    print(f"{EDITS - refused} of {EDITS} succeed. In {moved}, not all units keep their route.")


if __name__ == "__main__":
    main()
