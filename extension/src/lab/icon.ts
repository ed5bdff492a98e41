import { LabIcon } from "@jupyterlab/ui-components";

function bars(name: string, rows: string, figures: string): LabIcon {
  return new LabIcon({
    name: `workbench:${name}`,
    svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
      <path ${rows} d="M2 3h12v4H2zM6 10h8v4H6zM6 17h8v4H6z"/>
      <path ${figures} d="M16 3h6v4h-6zM16 10h4v4h-4zM16 17h2v4h-2z"/>
    </svg>`,
  });
}

const THEMED = 'class="jp-icon3 jp-icon-selectable" fill="#616161"';

export const icon = bars("icon", 'fill="#3d9bd9"', 'fill="#e69f00"');
export const plainIcon = bars("plain", THEMED, THEMED);
