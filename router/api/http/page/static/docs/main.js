// Lists the operations of /openapi.json.

import { call } from "../lib/api.js";
import { byId, h } from "../lib/dom.js";
import { Schemas } from "./schemas.js";
import { trialView } from "./trial.js";

function operationView(path, method, operation, schemas) {
  const [mediaType, { schema } = {}] = Object.entries(operation.requestBody?.content ?? {})[0] ?? [];
  const parameters = operation.parameters ?? [];
  return h("details", { class: "operation card" },
    h("summary", {},
      h("span", { class: `badge ${method}` }, method.toUpperCase()),
      h("code", {}, path),
      h("span", { class: "dim" }, operation.summary),
    ),
    h("div", { class: "content" },
      operation.description && h("p", {}, operation.description),
      trialView({ path, method, parameters, mediaType, schema }, schemas),
      schema && [h("h3", {}, "Body ", h("span", { class: "dim" }, mediaType)), schemas.fieldsView(schema)],
    ),
  );
}

try {
  const description = await (await call("openapi.json")).json();
  const schemas = new Schemas(description.components.schemas);
  byId("release").append(description.info.version);
  for (const [path, methods] of Object.entries(description.paths)) {
    for (const [method, operation] of Object.entries(methods)) {
      byId("operations").append(operationView(path, method, operation, schemas));
    }
  }
} catch (error) {
  byId("operations").append(h("p", { class: "notice bad", role: "alert" }, error.message));
}
