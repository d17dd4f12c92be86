// The server renders and escapes every value. This script themes the page, refreshes it and works its buttons.
"use strict";

const LIVE_MS = 3000;
const IDLE_MS = 30000; // An ended task can still be cleared.
const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);

// Theme

function followAirflowTheme() {
  const airflow = window.frameElement?.ownerDocument.documentElement;
  if (!airflow) return;
  const tokens = new Set(document.querySelector("style").textContent.match(/--chakra-[\w-]+/g));
  const apply = () => {
    const theirs = getComputedStyle(airflow);
    const ours = document.documentElement.style;
    for (const token of tokens) ours.setProperty(token, theirs.getPropertyValue(token));
    ours.colorScheme = airflow.classList.contains("dark") ? "dark" : "light";
  };
  apply();
  new MutationObserver(apply).observe(airflow, { attributeFilter: ["class"] });
}

// Loops

// Airflow tells a tab nothing of the iteration that is open, but names it in its own address, as a region.
function openRegion() {
  const airflow = new URLSearchParams(window.frameElement?.ownerDocument.location.search);
  const names = ["region_id", "region_index"];
  return names.every((name) => airflow.has(name)) ? names.map((name) => `&${name}=${encodeURIComponent(airflow.get(name))}`).join("") : "";
}

let region = ""; // Added to this page's address when it refreshes.

function followAirflowIteration() {
  if (!byId("iterations")) return;
  // An iteration that was picked on this page stays until another is picked in Airflow.
  let seen = new URLSearchParams(location.search).has("iteration") ? openRegion() : "";
  const follow = async () => {
    if (openRegion() === seen) return;
    region = seen = openRegion();
    main.style.visibility = "hidden"; // It shows another iteration, whose stop button must not be pressed.
    await refresh();
  };
  follow();
  setInterval(follow, 250);
}

// Refreshing

// In the zone that was chosen in Airflow's UI, or else the browser's.
function clockTime(moment) {
  const format = (timeZone) => moment.toLocaleTimeString([], { hourCycle: "h23", timeZone });
  try {
    return format(JSON.parse(localStorage.getItem("timezone")));
  } catch {
    return format(undefined);
  }
}

function localizeTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.title = time.textContent;
    time.textContent = clockTime(new Date(time.dateTime));
  }
}

// Changes `old` in place until it equals `fresh`. Its nodes stay, and with them scroll, focus and a selection.
function patch(old, fresh) {
  if (old.nodeName === "DETAILS") fresh.open = old.open;
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const [before, wanted] = [keyed(old), keyed(fresh)];
  for (const [key, node] of before) if (!wanted.has(key)) node.remove();
  let place = old.firstChild;
  for (const [key, node] of wanted) {
    const kept = before.get(key);
    if (kept) patch(kept, node);
    if (kept && kept === place) place = place.nextSibling;
    else old.insertBefore(kept ?? node, place);
  }
}

// A child is known by its id, or else as the nth of its tag since the last sibling with an id.
function keyed(parent) {
  const children = new Map();
  let [anchor, counts] = ["", {}];
  for (const node of parent.childNodes) {
    if (node.id) [anchor, counts] = [node.id, {}];
    counts[node.nodeName] = (counts[node.nodeName] ?? 0) + 1;
    children.set(`${anchor} ${node.nodeName} ${counts[node.nodeName]}`, node);
  }
  return children;
}

function show(fresh) {
  const focused = document.activeElement;
  localizeTimes(fresh);
  patch(main, fresh); // This also makes a hidden page visible again.
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // Its row has moved.
}

async function refresh() {
  if (main.dataset.live === "never") return;
  const asked = region;
  let trouble = "";
  try {
    const reply = await fetch(location.href + asked, { signal: AbortSignal.timeout(IDLE_MS) });
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main[data-live]");
    if (asked !== region) return;
    if (fresh) show(fresh);
    else trouble = `Airflow answered ${reply.status}.`;
  } catch {
    trouble = "Airflow cannot be reached.";
  }
  byId("trouble").textContent = `${trouble} What is below is out of date. Trying again…`;
  byId("trouble").hidden = !trouble;
}

async function keepRefreshing() {
  let took = 0;
  for (;;) {
    // A long run's page takes the server a while, so it is asked for less often.
    const pause = Math.max(main.dataset.live === "true" ? LIVE_MS : IDLE_MS, Math.min(5 * took, IDLE_MS));
    await new Promise((wake) => setTimeout(wake, pause));
    const began = performance.now();
    if (!document.hidden) await refresh();
    took = performance.now() - began;
  }
}

// Buttons

async function copy(button) {
  try {
    await navigator.clipboard.writeText(button.dataset.copy);
  } catch {
    // The clipboard API needs HTTPS or localhost.
    const field = Object.assign(document.body.appendChild(document.createElement("textarea")), { value: button.dataset.copy });
    field.style.position = "fixed";
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    if (!copied) return;
  }
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1500);
}

function askToStop({ url, arn, name, early }) {
  const dialog = document.querySelector("dialog");
  const [confirm, error] = [byId("confirm"), byId("confirm-error")];
  byId("confirm-job").textContent = name;
  byId("confirm-early").hidden = early !== "true";
  error.hidden = true;
  byId("cancel").onclick = () => dialog.close();
  confirm.onclick = async () => {
    confirm.disabled = true;
    const problem = await post(url, { job_arn: arn }, "the job may or may not be stopping");
    confirm.disabled = false;
    error.textContent = problem;
    error.hidden = !problem;
    if (!problem) dialog.close();
    refresh();
  };
  dialog.showModal();
}

async function rollBack(button) {
  const { url, confirmed, then } = button.dataset;
  button.disabled = true;
  const problem = await post(url, { confirmed }, "the rollback may or may not have begun");
  if (!problem) return location.assign(then);
  button.disabled = false;
  Object.assign(byId("confirm-error"), { textContent: problem, hidden: false });
}

// Returns what went wrong, or nothing.
async function post(url, body, doubt) {
  try {
    const headers = { "Content-Type": "application/json", "X-Requested-With": "agentrft" };
    const reply = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
    return reply.status === 204 ? "" : (await reply.json()).detail;
  } catch {
    return `Airflow gave no answer, so ${doubt}. It is safe to try again.`;
  }
}

// Airflow's frame lets no link open a tab, so its own window does that.
function openInNewTab(event, link) {
  event.preventDefault();
  (window.frameElement ? window.parent : window).open(link.href, "_blank", "noreferrer");
  if (link.id === "leave") history.back();
}

main.addEventListener("click", (event) => {
  const { target } = event;
  const link = target.closest("a[target=_blank]");
  if (link) openInNewTab(event, link);
  const button = target.closest("button");
  if (button?.dataset.copy) copy(button);
  if (button?.id === "stop") askToStop(button.dataset);
  if (button?.id === "roll-back") rollBack(button);
});

if (history.length === 1 && byId("leave")) location.replace(byId("leave").href); // This already is a new tab.
followAirflowTheme();
followAirflowIteration();
localizeTimes(main);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
keepRefreshing();
