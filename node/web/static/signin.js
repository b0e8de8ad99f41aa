import { keepToken } from "./api.js";
import { card, code, html, note } from "./dom.js";

export function signInPage(refused, done) {
  const input = html("input", { type: "password", autocomplete: "off", required: true });
  const submit = (event) => {
    event.preventDefault();
    keepToken(input.value);
    done();
  };
  return html(
    "form",
    { class: "signin", onsubmit: submit },
    card(
      "This dashboard needs the node's token",
      note(
        "Open the link that ",
        code("wardmesh dashboard DIR"),
        " prints, or paste the content of ",
        code("http.token"),
        " from the node's folder.",
      ),
      refused && html("p", { class: "problem", role: "alert" }, "That is not this node's token."),
      html("label", {}, "Token", input),
      html("button", { type: "submit" }, "Open"),
    ),
  );
}
