import assert from "node:assert/strict";
import { test } from "node:test";

import schema from "../schema/plugin.json";
import { meaningOf } from "../src/grid/keymap";

/** The meaning of a key with modifiers, such as `press("z", "Ctrl", "Shift")`. */
function press(key: string, ...modifiers: string[]) {
  const has = (name: string) => modifiers.includes(name);
  const [ctrlKey, metaKey, altKey, shiftKey] = [has("Ctrl"), has("Cmd"), has("Alt"), has("Shift")];
  return meaningOf({ key, ctrlKey, metaKey, altKey, shiftKey });
}

test("arrows move, with Shift they extend, and with Ctrl they go to the edge", () => {
  assert.deepEqual(press("ArrowDown"), { type: "move", rows: 1, columns: 0, extend: false });
  assert.deepEqual(press("ArrowUp", "Ctrl", "Shift"), {
    type: "move",
    rows: -Infinity,
    columns: 0,
    extend: true,
  });
});

test("Cmd works as Ctrl does, and Caps Lock makes no difference", () => {
  for (const modifier of ["Ctrl", "Cmd"]) {
    assert.deepEqual(press("Z", modifier), { type: "action", action: "undo" });
    assert.deepEqual(press("Z", modifier, "Shift"), { type: "action", action: "redo" });
  }
});

test("a character begins an edit, also when it is typed with AltGr", () => {
  assert.deepEqual(press("L", "Shift"), { type: "text", text: "L" });
  assert.deepEqual(press("@", "Ctrl", "Alt"), { type: "text", text: "@" });
  assert.deepEqual(press(" "), { type: "action", action: "fold" });
});

test("saving, the clipboard and Tab are left to the browser and to JupyterLab", () => {
  for (const key of "scxv") assert.deepEqual([press(key, "Ctrl"), press(key, "Cmd")], [null, null]);
  assert.equal(press("Tab"), null);
  assert.equal(press("f", "Alt"), null);
});

test("the grid's own keys agree with the default shortcuts in JupyterLab's settings", () => {
  // Training has a shortcut only in JupyterLab.
  const shortcuts = schema["jupyter.lab.shortcuts"].filter((s) => s.command !== "workbench:train");
  assert.ok(shortcuts.length > 10);
  for (const { command, keys } of shortcuts) {
    const [key = "", ...modifiers] = keys.join().replace("Accel", "Ctrl").split(" ").reverse();
    const meaning = press(key.replace("Space", " "), ...modifiers);
    assert.deepEqual(meaning, { type: "action", action: command.split(":")[1] });
  }
});
