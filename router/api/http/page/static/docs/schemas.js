// Shows JSON schemas as tables of fields.

import { h } from "../lib/dom.js";

const BOUNDS = {
  minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<",
  minLength: "length ≥", maxLength: "length ≤", minItems: "items ≥", maxItems: "items ≤",
};

const alternativesOf = (schema) => (schema.anyOf ?? schema.oneOf ?? [schema]).filter((each) => each.type !== "null");
const nameOf = (reference) => reference.split("/").at(-1);

export class Schemas {
  #definitions;

  constructor(definitions) {
    this.#definitions = definitions;
  }

  /** Returns the objects with named fields that a value may be, or may hold. */
  objectsIn(schema) {
    if (schema.$ref) return this.objectsIn(this.#definitions[nameOf(schema.$ref)]);
    if (schema.properties) return [schema];
    if (schema.items) return this.objectsIn(schema.items);
    if (!(schema.anyOf ?? schema.oneOf)) return [];
    return [...new Set(alternativesOf(schema).flatMap((each) => this.objectsIn(each)))];
  }

  fieldsView(schema) {
    const objects = this.objectsIn(schema);
    return objects.length === 1 ? this.#tableView(objects[0]) : objects.map((object) => this.#foldedView(object));
  }

  #tableView({ properties, required = [] }) {
    const names = new Set([...required, ...Object.keys(properties).sort()]);
    return h("dl", { class: "fields" },
      [...names].map((name) => this.#fieldView(name, properties[name], required.includes(name))),
    );
  }

  #fieldView(name, schema, isRequired) {
    const hasDefault = schema.default !== undefined && schema.default !== null;
    return h("div", {},
      h("dt", {}, h("code", {}, name), " ", isRequired && h("span", { class: "badge warn" }, "required")),
      h("dd", {},
        typeOf(schema),
        hasDefault && h("span", { class: "dim" }, " · default ", h("code", {}, JSON.stringify(schema.default))),
        schema.description && h("p", { class: "dim" }, schema.description),
      ),
      this.objectsIn(schema).map((object) => this.#foldedView(object)),
    );
  }

  /** Its fields are drawn when it opens, since a schema may hold itself. */
  #foldedView(object) {
    const ontoggle = ({ currentTarget: details }) => {
      if (details.children.length === 1) details.append(this.#tableView(object));
    };
    return h("details", { ontoggle }, h("summary", {}, object.title ?? "Fields"));
  }
}

function typeOf(schema) {
  if (schema.$ref) return nameOf(schema.$ref);
  if (schema.anyOf ?? schema.oneOf) return [...new Set(alternativesOf(schema).map(typeOf))].join(" or ");
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" or ");
  const type = schema.items ? `[${typeOf(schema.items)}]` : (schema.format ?? schema.type ?? "any");
  const bounds = Object.keys(BOUNDS).filter((name) => name in schema).map((name) => `${BOUNDS[name]} ${schema[name]}`);
  return bounds.length ? `${type} (${bounds.join(", ")})` : type;
}
