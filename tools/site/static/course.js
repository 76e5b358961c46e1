// The framework switch. A page holds all three frameworks, and course.css shows the chosen one.
(() => {
  const FRAMEWORKS = ["pytorch", "mxnet", "tensorflow"];
  const root = document.documentElement;
  const buttons = () => document.querySelectorAll(".switch button");

  function remembered() {
    try {
      return localStorage.getItem("framework");
    } catch {
      return null; // the reader has turned storage off
    }
  }

  function choose(framework) {
    root.dataset.framework = framework;
    for (const button of buttons()) {
      button.setAttribute("aria-pressed", button.value === framework);
    }
    try {
      localStorage.setItem("framework", framework);
    } catch {
      // the choice then lasts for this page only
    }
  }

  // The reader's place lies some share of the way between two blocks that all frameworks have.
  function findPlace() {
    const line = document.querySelector(".switch").getBoundingClientRect().bottom;
    const top = (block) => block.getBoundingClientRect().top;
    const shared = [
      ...document.querySelectorAll("article section > :not(section, [data-only], .switch)"),
    ].filter((block) => block.offsetHeight);
    const before = shared.findLast((block) => top(block) <= line);
    const after = shared.find((block) => top(block) > line);
    if (!before || !after) return () => -scrollY;
    // A block that is near the top of the window is what the reader is looking at.
    const near = top(after) < innerHeight / 2;
    const inside = before.getBoundingClientRect().bottom > line;
    const share = near ? 1 : inside ? 0 : (line - top(before)) / (top(after) - top(before));
    return () => top(before) + share * (top(after) - top(before));
  }

  // Until the reader scrolls, the place stays the same one, so that switching back undoes a switch.
  let place, foundAt;
  function keepingPlace(change) {
    if (scrollY !== foundAt) place = findPlace();
    const was = place();
    change();
    scrollBy({ top: place() - was, behavior: "instant" });
    foundAt = scrollY;
  }

  const address = new URL(location);
  const asked = [address.searchParams.get("framework"), remembered(), FRAMEWORKS[0]];
  choose(asked.find((name) => FRAMEWORKS.includes(name)));

  addEventListener("DOMContentLoaded", () => {
    choose(root.dataset.framework);
    if (address.searchParams.has("framework")) {
      address.searchParams.delete("framework"); // or a reload would undo the next switch
      history.replaceState(null, "", address);
    }
    for (const button of buttons()) {
      button.addEventListener("click", () => keepingPlace(() => choose(button.value)));
    }
  });

  // Back and Forward can bring a page out of memory, with an older choice.
  addEventListener("pageshow", (event) => {
    if (event.persisted && FRAMEWORKS.includes(remembered())) choose(remembered());
  });
})();
