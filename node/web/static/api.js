// The token lives in this tab alone. A cookie would also go to every other port of this host.

const KEY = "wardmesh-token";

export class Refused extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(KEY) !== null;

export const keepToken = (token) => sessionStorage.setItem(KEY, token.replace(/[^!-~]/g, ""));

/** Takes the token out of the link, so that it stays in no address bar or bookmark. */
export function takeTokenFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return;
  keepToken(token);
  history.replaceState(null, "", location.pathname);
}

export async function request(path, body) {
  const headers = {
    Authorization: `Bearer ${sessionStorage.getItem(KEY)}`,
    "Content-Type": "application/json",
  };
  const response = await fetch(
    path,
    body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers },
  );
  if (!response.ok) throw new Refused(response.status, (await response.json()).detail);
  return response;
}

export const ask = async (path, body) => (await request(path, body)).json();
