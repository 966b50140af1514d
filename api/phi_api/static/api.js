// REST API client. Every `path` is relative to "v1/", so a reverse proxy may add a path prefix.
import { createElement } from "./dom.js";

const OBJECT_URL_LIFETIME_MS = 60_000;

// localStorage, because a cookie would be sent to every port of this host. The key includes the
// path prefix, so that services behind one proxy do not receive each other's tokens.
const TOKEN_STORAGE_KEY = `phisweep-token${location.pathname.replace(/\/$/, "")}`;

/** A failed request: `status` is the HTTP status, and `fields` maps field names to messages. */
class ApiError extends Error {
  constructor(status, body) {
    super(body.detail ?? `The service answered ${status}.`);
    this.status = status;
    this.fields = body.fields ?? {};
  }
}

/** Return the stored access token, or null. */
export function getStoredToken() {
  return localStorage.getItem(TOKEN_STORAGE_KEY);
}

/** Remove the stored access token, which signs the user out. */
export function clearStoredToken() {
  localStorage.removeItem(TOKEN_STORAGE_KEY);
}

async function sendRequestWithToken(token, path, method, body = undefined) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(`v1/${path}`, { method, headers, body }).catch(() => {
    throw new ApiError(503, { detail: "The service is not answering. Check that it is running." });
  });
  if (!response.ok) {
    const errorBody = await response.json().catch(() => ({}));
    throw new ApiError(response.status, errorBody);
  }
  return response;
}

async function sendRequest(path, method = "GET", body = undefined) {
  try {
    return await sendRequestWithToken(getStoredToken(), path, method, body);
  } catch (error) {
    if (error.status === 401) dispatchEvent(new Event("unauthorized"));
    throw error;
  }
}

/**
 * Verify `token`, then store it, or the session token that replaces the owner's token.
 * @throws {ApiError} With status 401 if `token` is not valid.
 */
export async function startSession(token) {
  const isValidHeaderValue = /^[!-~]+$/.test(token);
  if (!isValidHeaderValue) throw new ApiError(401, {});
  const response = await sendRequestWithToken(token, "session", "POST");
  const session = await response.json();
  localStorage.setItem(TOKEN_STORAGE_KEY, session.token ?? token);
}

/**
 * Send a GET request, and return the parsed response body.
 * @throws {ApiError} On an error response, or with status 503 if the service is unreachable.
 */
export async function getResource(path) {
  const response = await sendRequest(path);
  return response.json();
}

/** Post a FormData or JSON `body`, and return the parsed response body. Throws ApiError. */
export async function postResource(path, body) {
  const response = await sendRequest(path, "POST", body);
  return response.json();
}

/** Send a DELETE request. Throws ApiError. */
export function deleteResource(path) {
  return sendRequest(path, "DELETE");
}

/** Return a job's API path, such as "sweeps/ID", which is also its dashboard route. */
export function getJobPath(job) {
  const collection = job.kind === "study" ? "studies" : `${job.kind}s`;
  return `${collection}/${job.id}`;
}

/** Save the response body as `filename`. A plain link could not send the Authorization header. */
export async function downloadFile(path, filename) {
  const response = await sendRequest(path);
  const url = URL.createObjectURL(await response.blob());
  createElement("a", { href: url, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(url), OBJECT_URL_LIFETIME_MS);
}

/**
 * Get a resource repeatedly. After a 5xx error, show the offline banner and retry.
 * @param {string} path
 * @param {AbortSignal} signal Stops the polling.
 * @param {function(object): (boolean|Promise<boolean>)} onResponse Returns whether to continue.
 * @param {number} intervalMs Delay between a response and the next request.
 * @throws {ApiError} On a 4xx response.
 */
export async function pollResource(path, signal, onResponse, intervalMs = 1000) {
  const offlineBanner = document.getElementById("offline");
  while (!signal.aborted) {
    try {
      const resource = await getResource(path);
      offlineBanner.hidden = true;
      if (signal.aborted) return;
      const shouldContinue = await onResponse(resource);
      if (!shouldContinue) return;
    } catch (error) {
      const isRetryable = error.status >= 500;
      if (!isRetryable) throw error;
      offlineBanner.hidden = false;
    }
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}
