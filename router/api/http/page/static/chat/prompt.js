// Lays a question out as `kvrelay chat` and `kvrelay warm` do. Other words would miss their KV.

export function userMessage({ question, attachments }) {
  const documents = attachments.filter((each) => each.kind === "document");
  const pictures = attachments.filter((each) => each.kind === "picture");
  const worded = documents.map(({ name, text }) => `The file ${name}:\n\n${text}`);
  const text = [...worded, question].filter(Boolean).join("\n\n");
  if (!pictures.length) return { role: "user", content: text };
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}
