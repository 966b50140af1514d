import { startSession } from "../api.js";
import { createElement, renderField, setChildren } from "../dom.js";

const TOKEN_HINT =
  "If you run this service, open the URL that phisweep serve printed, " +
  "or paste the file ~/.phisweep/token. " +
  "Otherwise ask its owner to run: phisweep token create NAME";

/**
 * Render the sign-in form.
 * @param {function(): void} options.onSignedIn Called once a token is accepted.
 * @param {string} [options.initialToken] A token from the URL, which is submitted immediately.
 */
export async function renderSignInPage(root, _signal, { onSignedIn, initialToken }) {
  const tokenInput = createElement("input", {
    type: "password",
    required: true,
    autocomplete: "off",
  });

  async function submitToken(token) {
    try {
      await startSession(token.trim());
      onSignedIn();
    } catch (error) {
      const isInvalid = error.status === 401;
      tokenInput.setError(isInvalid ? "That token is not valid, or was revoked." : error.message);
    }
  }

  function handleSubmit(event) {
    event.preventDefault();
    submitToken(tokenInput.value);
  }

  const form = createElement(
    "form",
    { class: "card", onsubmit: handleSubmit },
    renderField("Token", tokenInput, TOKEN_HINT),
    createElement("button", { class: "primary" }, "Sign in"),
  );
  setChildren(root, createElement("h1", {}, "Sign in"), form);
  tokenInput.focus();
  if (initialToken) await submitToken(initialToken);
}
