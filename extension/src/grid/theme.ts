import { themeQuartz } from "ag-grid-community";

import { ROW_HEIGHT } from "./layout";

/** Every colour is one of the screen's variables, so the grid changes with JupyterLab's theme. */
export const THEME = themeQuartz.withParams({
  accentColor: "var(--wb-accent)",
  backgroundColor: "var(--wb-background)",
  borderColor: "var(--wb-border)",
  browserColorScheme: "inherit",
  cellHorizontalPadding: 4,
  fontFamily: "inherit",
  fontSize: 12,
  foregroundColor: "var(--wb-text)",
  headerBackgroundColor: "var(--wb-background)",
  headerColumnResizeHandleColor: "var(--wb-resize-handle, transparent)",
  headerFontSize: 11,
  headerFontWeight: 400,
  headerHeight: ROW_HEIGHT,
  headerTextColor: "var(--wb-muted)",
  iconSize: 12,
  rowBorder: false,
  rowHoverColor: "rgba(128, 128, 128, 0.08)",
  selectedRowBackgroundColor: "color-mix(in srgb, var(--wb-accent) 22%, transparent)",
  rowHeight: ROW_HEIGHT,
  wrapperBorder: false,
  wrapperBorderRadius: 0,
});
