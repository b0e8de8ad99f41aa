const KEY = "wardmesh-theme";

/** The system's choice, until `button` is pressed. */
export function followTheme(button) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const current = () => localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light");
  const other = () => (current() === "dark" ? "light" : "dark");

  function apply() {
    document.documentElement.style.colorScheme = current();
    button.textContent = other() === "dark" ? "Dark" : "Light";
    button.ariaLabel = `Switch to the ${other()} theme`;
  }

  button.addEventListener("click", () => {
    localStorage.setItem(KEY, other());
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}
