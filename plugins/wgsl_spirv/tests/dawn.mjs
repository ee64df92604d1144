// Runs shaders in Dawn for dawn.py, by the example page's launcher: a line of JSON in, a line out.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import * as launcher from "../../../examples/browser/launch.mjs";

const { create, globals } = createRequire(import.meta.url)("webgpu");
Object.assign(globalThis, globals);
const gpu = create(["enable-dawn-features=allow_unsafe_apis"]);
const devices = {}, pipelines = {};

async function run({ code, description, uniforms, buffers }) {
  const device = (devices[description.features] ??= await launcher.openDevice(gpu, description));
  const pipeline = (pipelines[code] ??= await launcher.compile(device, code, description));
  const held = buffers.map((text) => launcher.upload(device, Buffer.from(text, "base64")));
  const argumentBytes = new Uint8Array(Buffer.from(uniforms, "base64"));
  await launcher.launch(device, pipeline, description, argumentBytes, held);
  const results = await Promise.all(held.map((buffer) => launcher.download(device, buffer)));
  return { buffers: results.map((bytes) => Buffer.from(bytes).toString("base64")) };
}

for await (const line of createInterface({ input: process.stdin })) {
  const reply = await run(JSON.parse(line)).catch((error) => ({ error: error.message }));
  console.log(JSON.stringify(reply));
}
process.exit(0);
