/** Creates an element. Strings become text and never markup, since users type many of them. */
export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className = "",
  ...content: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...content);
  return node;
}

/** A button that offers to solve a problem. Ctrl+. presses it, because Tab has other uses there. */
export function offerButton(label: string): HTMLButtonElement {
  const button = element("button", "wb-offer", element("span", "wb-text", label));
  button.append(element("kbd", "", "Ctrl+."));
  Object.assign(button, { tabIndex: -1, title: label });
  return button;
}

/** `crypto.randomUUID` is missing where JupyterLab is served over plain HTTP. */
export function randomId(): string {
  return `r${Math.random().toString(36).slice(2)}`;
}
