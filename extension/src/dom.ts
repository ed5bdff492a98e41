/** An element whose content is text, never markup: it often holds names that a user typed. */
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

/** A way out of a problem. Its key stands in for a tab stop, as Tab means other things there. */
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
