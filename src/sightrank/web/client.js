// What the page's modules share: the HTTP client, which prompts for the API key, and DOM helpers.

const NETWORK_FAILURE = 0; // in place of an HTTP status, when there is no response
const UNAUTHORIZED = 401;
const GONE = 410;
const TOO_MANY_REQUESTS = 429;
const TRANSIENT_STATUSES = [NETWORK_FAILURE, TOO_MANY_REQUESTS, 502, 503, 504];

const UNREACHABLE_MESSAGE = "The server can't be reached just now.";
const STATUS_MESSAGES = {
  413: "It is too large for this server.",
  429: "The server is busy.",
  502: UNREACHABLE_MESSAGE,
  503: UNREACHABLE_MESSAGE,
  504: UNREACHABLE_MESSAGE,
};

const API_KEY_STORAGE_KEY = "key";
const PRINTABLE_ASCII = /^[\x20-\x7e]+$/;

/** A failed request, with a message to display to the user. */
export class RequestError extends Error {
  /**
   * @param {string} message
   * @param {number} [status] The HTTP status, or 0 if there was no response.
   */
  constructor(message, status = NETWORK_FAILURE) {
    super(message);
    this.status = status;
  }

  /** Whether the server is unreachable or overloaded, so that a retry may succeed. */
  get isTransient() {
    return TRANSIENT_STATUSES.includes(this.status);
  }

  /** Whether the request named an upload that the server no longer has, for example after a restart. */
  get isUploadExpired() {
    return this.status === GONE;
  }
}

/** An HTTP client for the sightrank server. */
export class ApiClient {
  #apiKey = sessionStorage.getItem(API_KEY_STORAGE_KEY) ?? "";
  #pendingPrompt = null; // shared by concurrent requests, so that the user enters the key once

  /**
   * Send a request. On status 401, prompt for the API key and retry.
   *
   * @param {string} path Resolved against the page's URL even if it starts with "/", since a proxy may add a prefix.
   * @param {{method?: string, json?: object, body?: Blob, signal?: AbortSignal}} [options]
   * @returns {Promise<Response>} A successful response.
   * @throws {RequestError} On a network failure or an error status. If `signal` aborts, fetch's error is rethrown.
   */
  async sendRequest(path, options = {}) {
    const sentApiKey = this.#apiKey;
    const response = await fetchWithApiKey(path, sentApiKey, options);

    if (response.status === UNAUTHORIZED) {
      // If the key changed while the request was in flight, retry with the new one without prompting.
      if (sentApiKey === this.#apiKey) {
        this.#pendingPrompt ??= this.#promptForApiKey();
        await this.#pendingPrompt;
      }
      return this.sendRequest(path, options);
    }
    if (!response.ok) throw new RequestError(await readErrorMessage(response), response.status);
    return response;
  }

  /**
   * Send a request as `sendRequest` does, and parse the response body.
   *
   * @param {string} path
   * @param {object} [options] As for `sendRequest`.
   * @returns {Promise<object>}
   */
  async fetchJson(path, options) {
    const response = await this.sendRequest(path, options);
    return response.json();
  }

  /**
   * Load an image into an element. It goes through fetch, because an <img> can't send the Authorization header.
   *
   * @param {HTMLImageElement} image
   * @param {string} path
   * @param {number} maxSide The longest side, in pixels.
   * @param {AbortSignal} [signal]
   */
  async loadImage(image, path, maxSide, signal) {
    const response = await this.sendRequest(`${path}?edge=${maxSide}`, { signal });
    const objectUrl = URL.createObjectURL(await response.blob());
    image.src = objectUrl;
    await image.decode().catch(() => {}); // rejects if a later call has replaced src
    URL.revokeObjectURL(objectUrl);
  }

  /** Display the API key form, and resolve once the user has submitted a well-formed key. */
  #promptForApiKey() {
    const form = getElement("api-key-form");
    const input = getElement("api-key");
    const errorLine = getElement("api-key-error");

    errorLine.textContent = this.#apiKey ? "That key wasn't accepted. Try again." : "";
    form.hidden = false;
    input.select();
    input.focus();

    return new Promise((resolve) => {
      form.onsubmit = (event) => {
        event.preventDefault();
        const apiKey = input.value.trim();
        if (!PRINTABLE_ASCII.test(apiKey)) {
          errorLine.textContent = "A key has only plain letters, digits and signs. Leave out any curly quotes.";
          return;
        }

        this.#apiKey = apiKey;
        this.#pendingPrompt = null;
        sessionStorage.setItem(API_KEY_STORAGE_KEY, apiKey);
        form.hidden = true;
        getElement("query").focus();
        resolve();
      };
    });
  }
}

async function fetchWithApiKey(path, apiKey, { method = "GET", json, body, signal }) {
  const headers = {};
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  if (json) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(json);
  }

  const relativePath = path.replace(/^\//, "");
  try {
    return await fetch(relativePath, { method, headers, body, signal });
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new RequestError(UNREACHABLE_MESSAGE);
  }
}

async function readErrorMessage(response) {
  // A proxy's error page is not JSON.
  const { message } = await response.json().catch(() => ({}));
  // The server's messages about its queue and the request body are written for API clients.
  const isForApiClients = response.status === TOO_MANY_REQUESTS || message?.startsWith("The body");
  if (message && !isForApiClients) return message;
  return STATUS_MESSAGES[response.status] ?? `The server failed, with status ${response.status}.`;
}

/**
 * Return an element of page.html.
 *
 * @param {string} id
 * @returns {HTMLElement}
 */
export function getElement(id) {
  return document.getElementById(id);
}

/**
 * Return a deep copy of a <template>'s root element.
 *
 * @param {string} id The template's id.
 * @returns {HTMLElement}
 */
export function cloneTemplate(id) {
  return getElement(id).content.firstElementChild.cloneNode(true);
}

/**
 * Replace an element's content with `text`, wrapping each of `ranges` in a <mark>.
 *
 * @param {HTMLElement} element
 * @param {string} text
 * @param {Array<[number, number]>} ranges Sorted [start, end) offsets, in code points rather than UTF-16 units.
 */
export function renderHighlightedText(element, text, ranges) {
  const codePoints = Array.from(text);
  const sliceText = (start, end) => codePoints.slice(start, end).join("");

  element.replaceChildren();
  let offset = 0;
  for (const [start, end] of ranges) {
    const mark = document.createElement("mark");
    mark.textContent = sliceText(start, end);
    element.append(sliceText(offset, start), mark);
    offset = end;
  }
  element.append(sliceText(offset));
}
