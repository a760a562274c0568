// Training's episodes: a list to filter, and the chosen episode's group side by side.

const ROWS_AT_A_TIME = 60;

// An episode without the number comes last in each of these.
const ORDERS = {
  latest: ({ group }) => -group.step,
  earliest: ({ group }) => group.step,
  best: ({ episode }) => -(episode.reward ?? -Number.MAX_VALUE),
  worst: ({ episode }) => episode.reward ?? Number.MAX_VALUE,
  longest: ({ episode }) => -(episode.tokens ?? 0),
};

class EpisodeBrowser {
  constructor(runs) {
    this.fields = byId("filters").elements;
    this.groups = [];
    this.matches = [];
    this.pattern = null;
    offerRuns(this.fields.run, runs);
    byId("episodes-body").hidden = false;
    byId("filters").addEventListener("submit", (event) => event.preventDefault());
    byId("filters").addEventListener("input", ({ target }) =>
      target === this.fields.run ? this.load() : this.filter(),
    );
    byId("more").addEventListener("click", () => this.addRows());
  }

  /** Unpack the chosen run's episodes, and list them. */
  async load() {
    const run = this.fields.run.value;
    const { records, note } = await loadData(`training-${run}`);
    if (run !== this.fields.run.value) return; // another was chosen meanwhile
    this.groups = records.sort((a, b) => a.about.group_index - b.about.group_index);
    byId("episodes-note").textContent = note;
    const sources = [...new Set(records.flatMap(sourcesOf))].sort();
    setOptions(this.fields.source, [["", "all"], ...sources.map((name) => [name, name])]);
    this.fields.source.parentElement.hidden = !sources.length;
    document.querySelector(".list").classList.toggle("one-source", !sources.length);
    this.filter();
  }

  /** List the episodes of this step, or of the nearest one that the page has. */
  async showStep(run, step) {
    byId("filters").reset();
    this.fields.run.value = run;
    await this.load();
    let nearest = Infinity;
    for (const group of this.groups) {
      if (Math.abs(group.step - step) < Math.abs(nearest - step)) nearest = group.step;
    }
    if (this.groups.length) this.fields.firstStep.value = this.fields.lastStep.value = nearest;
    this.filter();
    byId("episodes").scrollIntoView();
  }

  filter() {
    const { source, firstStep, lastStep, lowest, highest, search, order } = this.fields;
    const pattern = searchPattern(search.value);
    const hasStep = rangeTest(firstStep, lastStep);
    const hasReward = rangeTest(lowest, highest);
    const matches = [];
    for (const group of this.groups) {
      if (!hasStep(group.step)) continue;
      if (source.value && !sourcesOf(group).includes(source.value)) continue;
      const allMatch = !pattern || promptMentions(group, pattern);
      for (const episode of group.episodes) {
        if (hasReward(episode.reward) && (allMatch || episodeMentions(episode, pattern))) {
          matches.push({ group, episode });
        }
      }
    }
    const key = ORDERS[order.value];
    this.matches = matches.sort((a, b) => key(a) - key(b));
    this.pattern = pattern;
    byId("episode-count").value = counted(matches.length, "episode");
    byId("episode-rows").replaceChildren();
    byId("group").replaceChildren();
    this.addRows();
    byId("episode-rows").firstChild?.click();
  }

  addRows() {
    const rows = byId("episode-rows");
    const next = this.matches.slice(rows.children.length, rows.children.length + ROWS_AT_A_TIME);
    rows.append(...next.map((match) => this.row(match)));
    byId("more").hidden = rows.children.length >= this.matches.length;
  }

  row({ group, episode }) {
    const replies = episode.messages.filter((message) => message.role === "assistant");
    const row = element(
      "tr",
      element("td.number", formatted(group.step)),
      element("td.source", sourcesOf(group).join(", ")),
      element("td.number", formatted(episode.reward)),
      element(`td.number${toneOf(episode.advantage)}`, signed(episode.advantage)),
      element("td.number", formatted(episode.tokens)),
      element("td", excerpt(group.opening)),
      element("td", excerpt(replies)),
    );
    row.tabIndex = 0;
    row.addEventListener("keydown", ({ key }) => key === "Enter" && row.click());
    row.addEventListener("click", () => {
      document.querySelector("tr.chosen")?.classList.remove("chosen");
      row.classList.add("chosen");
      this.showGroup(group, episode);
    });
    return row;
  }

  /** The whole group, whatever the filters say, since an advantage is relative to all of it. */
  showGroup(group, chosen) {
    const largest = group.episodes.reduce((x, one) => Math.max(x, Math.abs(one.advantage ?? 0)), 0);
    const cards = group.episodes.map((episode) => {
      const card = element("div.panel.card", answerView(episode, this.pattern, largest));
      card.classList.toggle("chosen", episode === chosen && group.episodes.length > 1);
      return card;
    });
    const place = group.about.group_index;
    const title = `Step ${group.step}${place === undefined ? "" : `, group ${place}`}`;
    byId("group").replaceChildren(openingPanel(group, title, this.pattern), cardGrid(cards));
  }
}

function sourcesOf({ about }) {
  return [...new Set([about.source, about.data_source].filter(Boolean))];
}

/** A test of whether a number lies between those in two fields, either of which may be empty. */
function rangeTest(lowField, highField) {
  const low = lowField.valueAsNumber;
  const high = highField.valueAsNumber;
  return (number) => (Number.isNaN(low) || number >= low) && (Number.isNaN(high) || number <= high);
}
