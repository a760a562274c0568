// Starts the page. When the episodes are listed, the body gets the class "ready".

async function main() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement;
  root.dataset.theme = systemTheme.matches ? "dark" : "light";

  const [overview] = (await loadData("overview")).records;
  const episodes = new EpisodeBrowser(overview.runs);
  const heldOut = new HeldOutBrowser(overview.runs);
  const draw = () => showOverview(overview, (run, step) => episodes.showStep(run, step));
  const setTheme = (isDark) => {
    root.dataset.theme = isDark ? "dark" : "light";
    draw(); // the charts hold their colours as values
  };
  systemTheme.addEventListener("change", () => setTheme(systemTheme.matches));
  byId("theme").addEventListener("click", () => setTheme(root.dataset.theme !== "dark"));

  draw();
  await episodes.load();
  whenInView(byId("held-out"), () => heldOut.load());
  document.body.classList.add("ready");
}

main().catch((error) => {
  byId("failure").textContent = `The report could not be shown: ${error}`;
  byId("failure").hidden = false;
  throw error;
});
