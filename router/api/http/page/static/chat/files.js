// Reads a file as a document or a picture, by the rules of `kvrelay chat --file`.

import { size } from "../lib/format.js";

const MAX_BYTES = 64 * 2 ** 20;

const FALLBACK_ENCODING = "windows-1252";

// A file's first bytes, with one character for each.
const PICTURES = [
  ["image/png", /^\x89PNG/],
  ["image/jpeg", /^\xff\xd8\xff/],
  ["image/gif", /^GIF8[79]a/],
  ["image/webp", /^RIFF.{4}WEBP/s],
  ["image/avif", /^.{4}ftypavi[fs]/s],
  ["image/bmp", /^BM.{4}\0{4}/s],
  ["image/tiff", /^(II\*\0|MM\0\*)/],
];
const UNREADABLE = [
  [/^%PDF/, "is a PDF, whose text this page cannot read. Save it as text, or use kvrelay chat --file."],
  [/^PK\x03\x04/, "is a ZIP archive or an office document. Save it as plain text first."],
];

/** Returns an attachment, or throws an Error that names the file and the cause. */
export async function readFile(file) {
  const { name } = file;
  if (file.size > MAX_BYTES) throw new Error(`${name} is larger than ${size(MAX_BYTES)}.`);
  const bytes = new Uint8Array(await file.arrayBuffer().catch(() => {
    throw new Error(`${name} cannot be read. It may be a folder, or have been moved.`);
  }));
  const start = String.fromCharCode(...bytes.subarray(0, 12));

  const [pictureType] = PICTURES.find(([, mark]) => mark.test(start)) ?? [];
  if (pictureType) return { kind: "picture", name, bytes, url: await dataUrl(bytes, pictureType) };
  const [, cause] = UNREADABLE.find(([mark]) => mark.test(start)) ?? [];
  if (cause) throw new Error(`${name} ${cause}`);

  const document = unicodeDocument(name, bytes, start) ?? inEncoding({ name, bytes }, FALLBACK_ENCODING);
  if (document.text.includes("\0")) throw new Error(`${name} ${whyNotText(file)}`);
  if (!document.text.trim()) throw new Error(`${name} is empty.`);
  return document;
}

/** Reads a document that is not Unicode. Its `encoding` is a guess, which the user can change. */
export function inEncoding({ name, bytes }, encoding) {
  return { ...documentOf(name, bytes, new TextDecoder(encoding)), encoding };
}

function unicodeDocument(name, bytes, start) {
  const encoding = { "\xff\xfe": "utf-16le", "\xfe\xff": "utf-16be" }[start.slice(0, 2)] ?? "utf-8";
  try {
    return documentOf(name, bytes, new TextDecoder(encoding, { fatal: true }));
  } catch {
    return null;
  }
}

function documentOf(name, bytes, decoder) {
  return { kind: "document", name, bytes, text: decoder.decode(bytes).replace(/\r\n?/g, "\n") };
}

function whyNotText(file) {
  if (file.type.startsWith("image/")) return "is a kind of picture that cannot be sent. Save it as JPEG or PNG.";
  if (/^(audio|video)\//.test(file.type)) return "is a recording. A chat takes documents and pictures.";
  return "is not plain text: it has NUL bytes. Convert it first.";
}

function dataUrl(bytes, type) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.readAsDataURL(new Blob([bytes], { type }));
  });
}
