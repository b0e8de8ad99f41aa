// What people read in place of the schema's names. `schema` is the answer of /v1/schema.

// A column may be named "constructor".
export const own = (table, key) => (table && Object.hasOwn(table, key) ? table[key] : undefined);

// For a flag of a `codes` or `text` column, that column and its type.
export const listOf = (schema, name) => own(schema.derived, name)?.match;

export function titleOf(schema, name) {
  if (name === schema.label) return schema.label_title ?? name;
  const list = listOf(schema, name)?.column;
  if (list) return `${titleOf(schema, list)}: ${valueTitle(schema, list, name.slice(list.length + 1))}`;
  return own(schema.titles, name)?.title ?? name;
}

export function valueTitle(schema, name, value) {
  const titles = name === schema.label ? schema.class_titles : own(schema.titles, name)?.titles;
  return own(titles, value) ?? String(value);
}
