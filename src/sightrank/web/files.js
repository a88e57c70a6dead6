// The files that the user dropped. IndexedDB stores them until they are removed, so they survive a page reload or a
// server restart.

import { cloneTemplate, getElement, RequestError } from "./client.js";

const MAX_FILE_BYTES = 32 * 2 ** 20;
const CONTENT_TOO_LARGE = 413;
const DATABASE_NAME = "sightrank";
const STORE_NAME = "files";

function waitForRequest(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function openDatabase() {
  const request = indexedDB.open(DATABASE_NAME);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE_NAME);
  return waitForRequest(request);
}

/**
 * The IndexedDB store. A record is `{file, key, upload}`, and has `upload` once the server has parsed the file.
 *
 * Errors are ignored: where IndexedDB is unavailable, as in some private windows, files last until a reload.
 */
class FileStore {
  #database = openDatabase();

  saveRecord(record) {
    return this.#runRequest((store) => store.put(record, record.key));
  }

  deleteRecord(key) {
    return this.#runRequest((store) => store.delete(key));
  }

  async loadRecords() {
    const records = await this.#runRequest((store) => store.getAll());
    return records ?? [];
  }

  async #runRequest(createRequest) {
    try {
      const database = await this.#database;
      const store = database.transaction(STORE_NAME, "readwrite").objectStore(STORE_NAME);
      return await waitForRequest(createRequest(store));
    } catch {
      return undefined;
    }
  }
}

/** One dropped file, with its upload state and its row in the list. */
class DroppedFile {
  abortController = new AbortController();
  row = cloneTemplate("file-template");
  isRejected = false; // whether the upload failed permanently
  transientError = null; // the last upload attempt's error, if a retry may succeed
  expiredUploadIds = new Set(); // the ids of this file's earlier uploads, which displayed hits may still contain

  constructor({ file, key, upload = null }) {
    this.file = file;
    this.key = key;
    this.upload = upload; // {id, sha256, pages}
    this.row.querySelector(".name").textContent = file.name;
  }

  get needsUpload() {
    return !this.upload && !this.isRejected;
  }

  renderStatus(text, { isError = false } = {}) {
    this.row.classList.toggle("failed", isError);
    this.row.querySelector(".upload-status").textContent = text;

    const action = this.upload || isError ? "Remove" : "Cancel";
    const button = this.row.querySelector("button");
    button.textContent = action;
    button.setAttribute("aria-label", `${action} ${this.file.name}`);
  }

  renderPageCount() {
    const pageCount = this.upload.pages;
    this.renderStatus(pageCount === 1 ? "Ready" : `${pageCount} pages`);
  }
}

/** The list of dropped files, which it keeps in sync with IndexedDB and the server. */
export class DroppedFileList {
  #client;
  #onChange;
  #store = new FileStore();
  #entries = [];
  #uploadQueue = Promise.resolve(); // serializes uploads, so that overlapping searches send each file once

  /**
   * @param {import("./client.js").ApiClient} client
   * @param {() => void} onChange Called after the user adds or removes files.
   */
  constructor(client, onChange) {
    this.#client = client;
    this.#onChange = onChange;
    this.#addEventListeners();
  }

  /** The number of files that haven't been rejected. */
  get fileCount() {
    return this.#entries.filter((entry) => !entry.isRejected).length;
  }

  /** Whether any file still has to be uploaded. */
  get hasPendingUploads() {
    return this.#entries.some((entry) => entry.needsUpload);
  }

  /** Add the files that IndexedDB has from an earlier page load. */
  async restoreFiles() {
    for (const record of await this.#store.loadRecords()) this.#addEntry(record);
  }

  /**
   * Upload the files that the server doesn't have.
   *
   * @returns {Promise<string[]>} The upload ids of all files that the server has accepted.
   * @throws {RequestError} If an upload failed with a transient error.
   */
  async uploadPendingFiles() {
    this.#uploadQueue = this.#uploadQueue.then(async () => {
      // Iterate over a copy, because entries can be removed during an upload.
      for (const entry of [...this.#entries]) await this.#uploadEntry(entry);
    });
    await this.#uploadQueue;

    const failedEntry = this.#entries.find((entry) => entry.transientError);
    if (failedEntry) throw failedEntry.transientError;

    const uploadedEntries = this.#entries.filter((entry) => entry.upload);
    return uploadedEntries.map((entry) => entry.upload.id);
  }

  /** Mark every file for another upload. Call this when any upload has expired, since the server doesn't say which. */
  invalidateUploads() {
    for (const entry of this.#entries) {
      if (!entry.upload) continue;
      this.#deleteUpload(entry);
      entry.expiredUploadIds.add(entry.upload.id);
      entry.upload = null;
    }
  }

  /**
   * Update a unit id whose file has been uploaded again, since each upload gets a new random id.
   *
   * @param {string} unit A `unit` id from the server: a file's id, "-", and the unit's number.
   * @returns {string} The same unit in the file's current upload, or `unit` if there is no newer upload.
   */
  resolveUnit(unit) {
    const [fileId, unitNumber] = unit.split("-");
    const entry = this.#entries.find((candidate) => candidate.expiredUploadIds.has(fileId));
    return entry?.upload ? `${entry.upload.id}-${unitNumber}` : unit;
  }

  #addEventListeners() {
    getElement("file-input").onchange = (event) => {
      this.#addFiles(event.target.files);
      event.target.value = ""; // so that choosing the same file again fires a change event
    };
    getElement("remove-all-files").onclick = () => this.#handleRemoveClick([...this.#entries]);
    for (const eventType of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(eventType, (event) => this.#handleDragEvent(event));
    }
  }

  #handleDragEvent(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    getElement("drop-zone").classList.toggle("drag-over", event.type === "dragover");
    if (event.type === "drop") this.#addFiles(event.dataTransfer.files);
  }

  #handleRemoveClick(entries) {
    for (const entry of entries) this.#removeEntry(entry);
    getElement("file-input").focus();
    this.#onChange();
  }

  #addFiles(files) {
    for (const [index, file] of [...files].entries()) {
      // IndexedDB returns records in key order, which is then the order in which they were added.
      const record = { file, key: [Date.now(), index] };
      if (file.size <= MAX_FILE_BYTES) this.#store.saveRecord(record);
      this.#addEntry(record);
    }
    this.#onChange();
  }

  #addEntry(record) {
    const entry = new DroppedFile(record);
    entry.row.querySelector("button").onclick = () => this.#handleRemoveClick([entry]);
    if (entry.upload) entry.renderPageCount();
    else entry.renderStatus("Waiting");

    this.#entries.push(entry);
    getElement("file-list").append(entry.row);
    getElement("remove-all-files").hidden = false;
  }

  #removeEntry(entry) {
    this.#entries.splice(this.#entries.indexOf(entry), 1);
    entry.abortController.abort();
    entry.row.remove();
    this.#store.deleteRecord(entry.key);
    this.#deleteUpload(entry);
    getElement("remove-all-files").hidden = this.#entries.length === 0;
  }

  #deleteUpload(entry) {
    if (!entry.upload) return;
    // The upload may have expired already, and the user can do nothing about a failure.
    this.#client.sendRequest(`v1/files/${entry.upload.id}`, { method: "DELETE" }).catch(() => {});
  }

  async #uploadEntry(entry) {
    const { signal } = entry.abortController;
    entry.transientError = null;
    if (!entry.needsUpload || signal.aborted) return;

    entry.renderStatus("Reading…");
    try {
      const upload = await this.#postFile(entry.file, signal);
      this.#handleUploadSuccess(entry, upload);
    } catch (error) {
      if (!signal.aborted) this.#handleUploadError(entry, error);
    }
  }

  async #postFile(file, signal) {
    if (file.size > MAX_FILE_BYTES) {
      const message = "It is larger than 32 MB. Put it in a folder that the server searches.";
      throw new RequestError(message, CONTENT_TOO_LARGE);
    }
    const path = `v1/files?name=${encodeURIComponent(file.name)}`;
    const { id, sha256, pages } = await this.#client.fetchJson(path, { method: "POST", body: file, signal });
    return { id, sha256, pages };
  }

  #handleUploadSuccess(entry, upload) {
    const original = this.#entries.find((other) => other.upload?.sha256 === upload.sha256);
    entry.upload = upload;

    if (original) {
      this.#removeEntry(entry);
      const hasSameName = original.file.name === entry.file.name;
      original.renderStatus(hasSameName ? "Already here" : `Already here; ${entry.file.name} is the same file`);
      return;
    }

    // Store the upload id for reuse after a reload. A second upload would orphan this one on the server.
    this.#store.saveRecord({ file: entry.file, key: entry.key, upload });
    entry.renderPageCount();
  }

  #handleUploadError(entry, error) {
    entry.renderStatus(error.message, { isError: true });
    if (error.isTransient) {
      entry.transientError = error;
    } else {
      entry.isRejected = true;
      this.#store.deleteRecord(entry.key);
    }
  }
}
