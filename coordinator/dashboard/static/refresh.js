// Fetches the page again, and replaces the parts that have changed. All else works without it.
const EVERY_MS = 2000;
const PATIENCE_MS = 30000;

const liveParts = (page) => [...page.querySelectorAll("[data-live]")];
const names = (page) => liveParts(page).map((part) => part.id).join();

function update(part, fresh) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.containsNode(part, true);
  if (selected || part.isEqualNode(fresh)) return;
  const focused = part.contains(document.activeElement) && document.activeElement.getAttribute("href");
  part.className = fresh.className;
  if (!part.className) part.removeAttribute("class");
  part.replaceChildren(...fresh.childNodes);
  // The link with the same address, never the one in the same place, which may now do another thing.
  const links = [...part.querySelectorAll("a")];
  links.find((link) => link.getAttribute("href") === focused)?.focus({ preventScroll: true });
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.getElementById("main")) throw new Error("a proxy answered in the dashboard's place");
  if (names(page) !== names(document)) return location.reload();
  document.title = page.title;
  for (const part of liveParts(document)) update(part, page.getElementById(part.id));
}

async function keepRefreshing() {
  if (!document.hidden) {
    const failed = await refresh().then(() => false, () => true);
    document.getElementById("unreachable").hidden = !failed;
  }
  setTimeout(keepRefreshing, EVERY_MS);
}

setTimeout(keepRefreshing, EVERY_MS);
