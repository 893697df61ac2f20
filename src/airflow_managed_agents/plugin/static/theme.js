// Follows Airflow's light or dark theme, which is a class on its own document. Outside Airflow, the system's.

export function followTheme(onChange) {
  const root = document.documentElement;
  const host = window.frameElement?.ownerDocument.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    root.dataset.theme = (host ? host.classList.contains("dark") : system.matches) ? "dark" : "light";
    onChange();
  };
  root.toggleAttribute("data-framed", Boolean(host));
  if (host) new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  system.addEventListener("change", apply);
  apply();
}
