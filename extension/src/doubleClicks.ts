/**
 * A button of the class `wb-once` ignores the second click of a double click. The first may have
 * put another button under the pointer, such as Pause or the next finding's Apply.
 */
document.addEventListener(
  "click",
  (event) => {
    if (event.detail > 1 && (event.target as Element).closest(".wb-once")) event.stopPropagation();
  },
  { capture: true },
);
