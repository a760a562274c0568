// One held-out prompt's answers, from the first evaluation to the last.

const MOST_OFFERED_PROMPTS = 1000; // a menu is slow beyond this, and the search finds the others

class HeldOutBrowser {
  constructor(runs) {
    this.fields = byId("held-out-choice").elements;
    this.prompts = [];
    offerRuns(this.fields.run, runs);
    byId("held-out-choice").addEventListener("submit", (event) => event.preventDefault());
    this.fields.run.addEventListener("input", () => this.load());
    this.fields.search.addEventListener("input", () => this.filter());
    this.fields.prompt.addEventListener("input", () => this.show());
  }

  async load() {
    const run = this.fields.run.value;
    const { records, note } = await loadData(`held-out-${run}`);
    if (run !== this.fields.run.value) return; // another was chosen meanwhile
    this.prompts = records;
    byId("held-out-note").textContent = note;
    this.fields.search.hidden = this.fields.prompt.parentElement.hidden = !records.length;
    this.filter();
  }

  filter() {
    const pattern = searchPattern(this.fields.search.value);
    const isFound = (prompt) =>
      !pattern ||
      promptMentions(prompt, pattern) ||
      prompt.episodes.some((episode) => episodeMentions(episode, pattern));
    const found = [...this.prompts.entries()].filter(([, prompt]) => isFound(prompt));
    const offered = found.slice(0, MOST_OFFERED_PROMPTS);
    setOptions(this.fields.prompt, offered.map(([at, prompt]) => [at, menuText(prompt)]));
    if (found.length > offered.length) {
      const rest = new Option(`Search to find the other ${found.length - offered.length}`, "");
      rest.disabled = true;
      this.fields.prompt.append(rest);
    }
    this.show();
  }

  show() {
    const prompt = this.prompts[this.fields.prompt.value];
    if (!prompt) return byId("history").replaceChildren();
    const pattern = searchPattern(this.fields.search.value);
    const cards = prompt.evaluations.map(({ step, answers, reward }) => {
      const episodes = prompt.episodes.filter((episode) => episode.step === step);
      const mean = answers > 1 && reward !== null ? `mean reward ${formatted(reward)}` : null;
      const remark = mean && element("span.faint", ` · ${mean} of ${answers} answers`);
      const title = element("h3", step ? `Step ${step}` : "Before training", remark);
      return element("div.panel.card", title, episodes.map((one) => answerView(one, pattern)));
    });
    byId("history").replaceChildren(openingPanel(prompt, "Prompt", pattern), cardGrid(cards));
  }
}

/** It starts with the first and last rewards, so the prompts that changed stand out. */
function menuText(prompt) {
  const rewards = [prompt.evaluations[0], prompt.evaluations.at(-1)].map(({ reward }) => reward);
  const change = rewards.map((reward) => formatted(reward) || "none").join(" → ");
  return [change, ...sourcesOf(prompt), excerpt(prompt.opening)].join(" · ");
}
