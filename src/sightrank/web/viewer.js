// The modal dialog that displays a hit at reading size.

import { getElement, renderHighlightedText } from "./client.js";

const IMAGE_MAX_SIDE_PIXELS = 2200;
// The id of the button that each key clicks.
const SHORTCUTS = { p: "previous-hit", n: "next-hit", z: "zoom" };
const PAGING_SHORTCUTS = { ArrowLeft: "previous-page", ArrowRight: "next-page" };

/** Create the overlay for a bounding box, whose coordinates are fractions of the page's width and height. */
function createRegionOverlay([left, top, right, bottom]) {
  const overlay = document.createElement("span");
  overlay.style.left = `${100 * left}%`;
  overlay.style.top = `${100 * top}%`;
  overlay.style.width = `${100 * (right - left)}%`;
  overlay.style.height = `${100 * (bottom - top)}%`;
  return overlay;
}

function scrollToFirstRegion(inlineAlignment) {
  getElement("regions").firstChild?.scrollIntoView({ block: "nearest", inline: inlineAlignment });
}

/** The viewer dialog, which steps through a search's hits and through the pages of a hit's file. */
export class Viewer {
  #client;
  #droppedFiles;
  #dialog = getElement("viewer");
  #image = getElement("page-view").querySelector("img");
  #abortController = new AbortController();

  #hits = [];
  #hitIndex = 0;
  #query = "";
  #page = null; // the /v1/page response on display

  /**
   * @param {import("./client.js").ApiClient} client
   * @param {import("./files.js").DroppedFileList} droppedFiles Uploaded again if the server no longer has them.
   */
  constructor(client, droppedFiles) {
    this.#client = client;
    this.#droppedFiles = droppedFiles;

    getElement("close-viewer").onclick = () => this.close();
    getElement("previous-hit").onclick = () => this.#showHit(this.#hitIndex - 1);
    getElement("next-hit").onclick = () => this.#showHit(this.#hitIndex + 1);
    getElement("previous-page").onclick = () => this.#showAdjacentPage(this.#page?.previous);
    getElement("next-page").onclick = () => this.#showAdjacentPage(this.#page?.next);
    getElement("zoom").onclick = () => this.#toggleZoom();
    this.#dialog.onkeydown = (event) => this.#handleKeyDown(event);
  }

  /**
   * Open the dialog on one hit.
   *
   * @param {object[]} hits The `results` of /v1/search, in display order.
   * @param {number} hitIndex The index in `hits` of the hit to display.
   * @param {string} query The query whose matches are highlighted.
   */
  open(hits, hitIndex, query) {
    this.#hits = hits;
    this.#query = query;
    if (!this.#dialog.open) {
      getElement("page-view").hidden = true;
      getElement("page-text").hidden = true;
      getElement("viewer-title").textContent = "Opening…";
      this.#dialog.showModal();
    }
    this.#showHit(hitIndex);
  }

  /** Close the dialog, if it is open. */
  close() {
    this.#dialog.close();
  }

  #showHit(hitIndex) {
    this.#hitIndex = hitIndex;
    this.#page = null;
    getElement("previous-hit").disabled = hitIndex === 0;
    getElement("next-hit").disabled = hitIndex === this.#hits.length - 1;
    this.#showPage(this.#hits[hitIndex].unit);
  }

  #showAdjacentPage(unit) {
    if (unit) this.#showPage(unit);
  }

  /** Load and render a page or passage, by the server's `unit` id. */
  async #showPage(unit, { isRetry = false } = {}) {
    this.#abortController.abort();
    this.#abortController = new AbortController();
    const { signal } = this.#abortController;

    const hit = this.#hits[this.#hitIndex];
    const currentUnit = this.#droppedFiles.resolveUnit(unit);
    const isHitPage = currentUnit === this.#droppedFiles.resolveUnit(hit.unit);
    getElement("viewer-error").textContent = "";
    try {
      const json = { unit: currentUnit, query: this.#query, snippet: isHitPage ? hit.snippet : "" };
      const page = await this.#client.fetchJson("v1/page", { method: "POST", json, signal });
      if (page.picture) await this.#client.loadImage(this.#image, page.picture, IMAGE_MAX_SIDE_PIXELS, signal);
      if (signal.aborted) return;

      this.#page = page;
      this.#renderHeader(page, isHitPage);
      this.#renderContent(page);
      this.#restoreFocus();
    } catch (error) {
      if (signal.aborted) return;
      if (error.isUploadExpired && !isRetry) await this.#uploadAndRetry(unit, signal);
      else getElement("viewer-error").textContent = error.message;
    }
  }

  async #uploadAndRetry(unit, signal) {
    this.#droppedFiles.invalidateUploads();
    await this.#droppedFiles.uploadPendingFiles().catch(() => {}); // the retry reports a failure
    if (signal.aborted) return; // the user opened another page during the upload
    await this.#showPage(unit, { isRetry: true });
  }

  #renderHeader(page, isHitPage) {
    const pageLabel = page.page ? `${page.label}, page ${page.page}` : page.label;
    const hitPosition = isHitPage ? ` (hit ${this.#hitIndex + 1} of ${this.#hits.length})` : "";
    this.#image.alt = pageLabel;
    getElement("viewer-title").textContent = pageLabel + hitPosition;

    getElement("previous-page").disabled = !page.previous;
    getElement("next-page").disabled = !page.next;
    getElement("zoom").disabled = !page.picture;
  }

  #renderContent(page) {
    getElement("page-view").hidden = !page.picture;
    getElement("regions").replaceChildren(...page.regions.map(createRegionOverlay));

    const textDetails = getElement("page-text");
    textDetails.hidden = !page.text;
    textDetails.open = !page.picture;
    renderHighlightedText(textDetails.querySelector("p"), page.text, page.marks);

    getElement("viewer-content").scrollTo(0, 0);
    scrollToFirstRegion("nearest");
  }

  /** Move the focus into the dialog if the focused button was disabled, since the shortcuts need it there. */
  #restoreFocus() {
    const focusedElement = document.activeElement;
    if (focusedElement.disabled || !this.#dialog.contains(focusedElement)) getElement("viewer-content").focus();
  }

  #toggleZoom() {
    const isZoomed = getElement("page-view").classList.toggle("zoomed");
    getElement("zoom").setAttribute("aria-pressed", isZoomed);
    scrollToFirstRegion("start");
  }

  #handleKeyDown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;

    // On a zoomed page, the arrow keys scroll.
    const isZoomed = getElement("page-view").classList.contains("zoomed");
    const shortcuts = isZoomed ? SHORTCUTS : { ...SHORTCUTS, ...PAGING_SHORTCUTS };
    const buttonId = shortcuts[event.key];
    if (buttonId) getElement(buttonId).click();
  }
}
