// The search page's entry point: run the query in the URL, and render its hits.

import { ApiClient, cloneTemplate, getElement, renderHighlightedText } from "./client.js";
import { DroppedFileList } from "./files.js";
import { Viewer } from "./viewer.js";

const MAX_DISPLAYED_HITS = 12;
const MAX_RERANKED_HITS = 5; // top_n of the full search, which runs the VLM
const RELEVANCE_THRESHOLD = 0.05;
const THUMBNAIL_MAX_SIDE_PIXELS = 280;
const FAST_POLL_INTERVAL_MS = 1500;
const IDLE_POLL_INTERVAL_MS = 4000;

const PENDING_RELEVANCE_TEXT = "Checking…";
const REDUNDANT_NOTE_PATTERN = /^(Nothing is likely|Indexing is)/; // notes that the status line already covers
const FOCUS_OFFSETS = { ArrowDown: 1, ArrowUp: -1 };

function readUrlQuery() {
  const parameters = new URLSearchParams(location.hash.slice(1) || location.search);
  return parameters.get("q")?.trim() ?? "";
}

/** Put `query` in the URL's fragment, which the browser doesn't send, so that no proxy logs it. */
function pushUrlQuery(query) {
  const fragment = query ? `#${new URLSearchParams({ q: query })}` : "";
  history.pushState(null, "", location.pathname + fragment);
}

function readInputQuery() {
  return getElement("query").value.trim();
}

function formatCount(count, noun) {
  const suffix = count === 1 ? "" : "s";
  return `${count.toLocaleString("en")} ${noun}${suffix}`;
}

function formatRelevance(relevance, isFinal) {
  if (relevance === null) return isFinal ? "Further down, and not checked." : PENDING_RELEVANCE_TEXT;
  const verdict = relevance < RELEVANCE_THRESHOLD ? "Unlikely" : "Likely";
  return `${verdict} to match: relevance ${relevance.toFixed(2)}.`;
}

function formatCopies(copies) {
  return copies ? ` Also in ${formatCount(copies.length, "other place")}.` : "";
}

function getBaseName(path) {
  return path.split(/[\\/]/).pop() || path;
}

/** List the work that remains on the files that have been read, such as "40 texts to embed, 1 image to embed". */
function formatPendingWork(coverage) {
  const stages = [
    [coverage.pending_ocr_count, "page", "to run OCR on"],
    [coverage.pending_text_embedding_count, "text", "to embed"],
    [coverage.pending_image_embedding_count, "image", "to embed"],
  ];
  const pendingStages = stages.filter(([count]) => count > 0);
  return pendingStages.map(([count, noun, action]) => `${formatCount(count, noun)} ${action}`).join(", ");
}

/** Return the sentence that follows a search's status if its index was incomplete. */
function formatCoverageCaveat(coverage) {
  if (coverage.is_complete) return "";
  if (coverage.unread_file_count) return ` ${formatCount(coverage.unread_file_count, "file")} can't be searched yet.`;
  return ` Indexing is unfinished, so hits may be missing: ${formatPendingWork(coverage)}.`;
}

/** Describe what a search covers: the dropped files if there are any, else the server's directories. */
function formatScope(serverStatus, droppedFileCount) {
  const directoryNames = serverStatus?.folders.map(getBaseName).join(", ");
  if (droppedFileCount) {
    const exclusion = directoryNames ? ", not the folders" : "";
    return `Searching ${formatCount(droppedFileCount, "dropped file")}${exclusion}`;
  }
  if (!directoryNames) return "";

  const progress = serverStatus.coverage.is_complete ? "" : `; indexing is at ${serverStatus.percent}%`;
  const failure = serverStatus.error ? `. ${serverStatus.error}` : "";
  return `${formatCount(serverStatus.files, "file")} in ${directoryNames}${progress}${failure}`;
}

function renderStatus(text, { isBusy = false, isWarning = false } = {}) {
  getElement("status").textContent = text;
  getElement("status").classList.toggle("warning", isWarning);
  getElement("stop").hidden = !isBusy;
  getElement("hits").setAttribute("aria-busy", isBusy);
}

function renderFinalStatus({ results, likely, coverage }, elapsedSeconds) {
  if (results.length === 0) {
    renderStatus(coverage.is_complete ? "There is nothing to search." : "There is nothing to search yet.");
    return;
  }

  const caveat = formatCoverageCaveat(coverage);
  if (likely === false) {
    renderStatus(`Nothing is likely to match. These are the nearest.${caveat}`, { isWarning: true });
  } else {
    renderStatus(`Done in ${elapsedSeconds.toFixed(1)} s.${caveat}`);
  }
}

function renderNotes(notes) {
  const items = notes.map((note) => {
    const item = document.createElement("li");
    item.textContent = note;
    return item;
  });

  const details = getElement("notes");
  details.hidden = notes.length === 0;
  details.querySelector("summary").textContent = formatCount(notes.length, "note");
  details.querySelector("ul").replaceChildren(...items);
}

/** Return the reranked hits, followed by the quick search's other hits. */
function mergeHits(rerankedHits, quickHits) {
  const rerankedUnits = new Set(rerankedHits.map((hit) => hit.unit));
  const remainingHits = quickHits.filter((hit) => !rerankedUnits.has(hit.unit));
  return [...rerankedHits, ...remainingHits].slice(0, MAX_DISPLAYED_HITS);
}

/** Return the element that a key press should focus: "/" selects the query input, and the arrows step through hits. */
function findFocusTarget(event) {
  if (event.key === "/") return event.target.closest("input, dialog") ? null : getElement("query");
  if (!(event.key in FOCUS_OFFSETS)) return null;

  const focusOrder = [getElement("query"), ...getElement("hits").querySelectorAll("button")];
  const index = focusOrder.indexOf(event.target);
  return index < 0 ? null : focusOrder[index + FOCUS_OFFSETS[event.key]];
}

function handleKeyDown(event) {
  const focusTarget = findFocusTarget(event);
  if (!focusTarget) return;
  event.preventDefault();
  focusTarget.focus();
}

/** The list of hits. */
class HitList {
  #client;
  #viewer;
  #element = getElement("hits");
  #rowsByUnit = new Map(); // rows are reused, so that a hit keeps its thumbnail and focus when it is reranked
  #requestedThumbnails = new WeakSet();

  constructor(client, viewer) {
    this.#client = client;
    this.#viewer = viewer;
  }

  renderHits(hits, query, { isFinal }) {
    const focusedElement = document.activeElement;
    const previousRows = this.#rowsByUnit;

    this.#rowsByUnit = new Map();
    for (const [index, hit] of hits.entries()) {
      const row = previousRows.get(hit.unit) ?? cloneTemplate("hit-template");
      this.#renderRow(row, hit, isFinal);
      row.querySelector("button").onclick = () => this.#viewer.open(hits, index, query);
      this.#rowsByUnit.set(hit.unit, row);
    }
    this.#element.replaceChildren(...this.#rowsByUnit.values());
    this.setStale(false);

    // replaceChildren blurs a row, even one that it inserts again.
    if (focusedElement !== document.activeElement && focusedElement.isConnected) focusedElement.focus();
  }

  /** Dim the hits while they belong to another query than the one in the input. */
  setStale(isStale) {
    this.#element.classList.toggle("stale", isStale);
  }

  markPendingHitsCancelled() {
    for (const label of this.#element.querySelectorAll(".relevance")) {
      label.textContent = label.textContent.replace(PENDING_RELEVANCE_TEXT, "Not checked.");
    }
  }

  #renderRow(row, hit, isFinal) {
    this.#renderThumbnail(row.querySelector("img"), hit.picture);
    row.querySelector(".name").textContent = hit.label;
    row.querySelector(".page").textContent = hit.page ? `page ${hit.page}` : "";
    row.querySelector(".relevance").textContent =
      formatRelevance(hit.relevance, isFinal) + formatCopies(hit.metadata.copies);
    renderHighlightedText(row.querySelector(".snippet"), hit.snippet, hit.marks);
  }

  #renderThumbnail(image, path) {
    image.hidden = !path;
    if (!path || this.#requestedThumbnails.has(image)) return;

    this.#requestedThumbnails.add(image);
    const allowRetry = () => this.#requestedThumbnails.delete(image);
    this.#client.loadImage(image, path, THUMBNAIL_MAX_SIDE_PIXELS).catch(allowRetry);
  }
}

/** The page's controller, which runs searches and polls the server's status. */
class SearchPage {
  #client = new ApiClient();
  #droppedFiles = new DroppedFileList(this.#client, () => this.#runSearch());
  #viewer = new Viewer(this.#client, this.#droppedFiles);
  #hitList = new HitList(this.#client, this.#viewer);

  #abortController = new AbortController();
  #serverStatus = null; // the last /v1/status response
  #needsRetry = false; // whether to repeat the search once the server is reachable, or has finished indexing

  async start() {
    getElement("search-form").onsubmit = (event) => this.#handleSubmit(event);
    getElement("query").oninput = () => this.#hitList.setStale(readInputQuery() !== readUrlQuery());
    getElement("stop").onclick = () => this.#cancelSearch();
    document.onkeydown = handleKeyDown;
    window.onpopstate = () => this.#handleNavigation();

    await this.#droppedFiles.restoreFiles();
    this.#serverStatus = await this.#client.fetchJson("v1/status").catch(() => null);

    // Don't erase text that the user typed while the page was loading.
    if (readUrlQuery() || !getElement("query").value) this.#handleNavigation();
    this.#pollStatus();
  }

  #handleSubmit(event) {
    event.preventDefault();
    const query = readInputQuery();
    if (query !== readUrlQuery()) pushUrlQuery(query);
    this.#runSearch();
  }

  #handleNavigation() {
    this.#viewer.close();
    getElement("query").value = readUrlQuery();
    this.#runSearch();
  }

  #cancelSearch() {
    this.#abortController.abort();
    this.#hitList.markPendingHitsCancelled();
    renderStatus("Stopped.");
    getElement("query").focus();
  }

  /** Abort the search in progress, and run the URL's query. */
  async #runSearch() {
    this.#abortController.abort();
    this.#abortController = new AbortController();
    const { signal } = this.#abortController;

    const query = readUrlQuery();
    this.#needsRetry = false;
    this.#renderSearchStart(query);
    try {
      await this.#searchWithUploadRetry(query, signal);
    } catch (error) {
      if (signal.aborted) return;
      this.#handleSearchError(error);
    }
    this.#renderScope();
  }

  async #searchWithUploadRetry(query, signal) {
    try {
      await this.#uploadAndSearch(query, signal);
    } catch (error) {
      if (!error.isUploadExpired) throw error;
      this.#droppedFiles.invalidateUploads();
      await this.#uploadAndSearch(query, signal);
    }
  }

  async #uploadAndSearch(query, signal) {
    const uploadIds = await this.#droppedFiles.uploadPendingFiles();
    if (signal.aborted) return;

    const hasUploads = uploadIds.length > 0;
    const hasNoDocuments = !hasUploads && this.#serverStatus?.folders.length === 0;
    if (query && !hasNoDocuments) {
      await this.#fetchAndRenderHits(query, uploadIds, signal);
      return;
    }

    const serverNotes = this.#serverStatus?.notes ?? [];
    this.#hitList.renderHits([], query, { isFinal: true });
    renderNotes(hasUploads ? [] : serverNotes);
    renderStatus(hasNoDocuments ? "Add a file to search." : "");
  }

  /** Render the quick search's hits at once, and then the full search's. */
  async #fetchAndRenderHits(query, uploadIds, signal) {
    const startTimeMs = performance.now();
    const postSearch = (options) => {
      const json = { query, files: uploadIds, ...options };
      return this.#client.fetchJson("v1/search", { method: "POST", json, signal });
    };

    renderStatus("Searching…", { isBusy: true });
    const quickResponse = await postSearch({ top_n: MAX_DISPLAYED_HITS, quick: true });
    this.#hitList.renderHits(quickResponse.results, query, { isFinal: false });

    renderStatus("First results. Reading the best of them closely…", { isBusy: true });
    const fullResponse = await postSearch({ top_n: MAX_RERANKED_HITS });
    this.#hitList.renderHits(mergeHits(fullResponse.results, quickResponse.results), query, { isFinal: true });

    this.#needsRetry = !fullResponse.coverage.is_complete;
    const elapsedSeconds = (performance.now() - startTimeMs) / 1000;
    renderNotes(fullResponse.notes.filter((note) => !REDUNDANT_NOTE_PATTERN.test(note)));
    renderFinalStatus(fullResponse, elapsedSeconds);
  }

  #handleSearchError(error) {
    this.#needsRetry = Boolean(error.isTransient);
    const retryNotice = this.#needsRetry ? " This page will try again by itself." : "";
    getElement("search-error").textContent = error.message + retryNotice;
    renderStatus("");
  }

  #renderSearchStart(query) {
    document.title = query ? `${query} – sightrank` : "sightrank";
    getElement("search-error").textContent = "";
    this.#hitList.setStale(true);
    this.#renderScope();

    if (!this.#droppedFiles.hasPendingUploads) return;
    if (query) renderStatus("Reading your files. The search follows.", { isBusy: true });
    else renderStatus("Reading your files…");
  }

  #renderScope() {
    getElement("scope").textContent = formatScope(this.#serverStatus, this.#droppedFiles.fileCount);
  }

  async #pollStatus() {
    try {
      this.#serverStatus = await this.#client.fetchJson("v1/status");
      this.#renderScope();
      if (this.#needsRetry && this.#canRetryNow()) this.#runSearch();
    } catch {
      getElement("scope").textContent = "The server can't be reached just now";
    }

    const expectsChange = this.#serverStatus?.coverage.is_complete === false || this.#needsRetry;
    setTimeout(() => this.#pollStatus(), expectsChange ? FAST_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS);
  }

  /** A search of a partial index is repeated only when indexing ends. Other retries need only a reachable server. */
  #canRetryNow() {
    const hasFailed = getElement("search-error").textContent !== "";
    return hasFailed || this.#droppedFiles.fileCount > 0 || this.#serverStatus.coverage.is_complete;
  }
}

await new SearchPage().start();
