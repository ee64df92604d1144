// Launches a shader that `coopmat emit` wrote, by the JSON description beside it.

const TYPES = { i32: "Int32", u32: "Uint32", f32: "Float32" };

// A device with the features that the shader needs.
export async function openDevice(gpu, description) {
  const adapter = await gpu?.requestAdapter();
  if (!adapter) throw new Error("this browser has no WebGPU adapter");
  const missing = description.features.filter((name) => !adapter.features.has(name));
  if (missing.length) throw new Error(`the adapter lacks ${missing.join(", ")}`);
  const { subgroupMinSize: least, subgroupMaxSize: most } = adapter.info;
  const size = description.subgroup_size;
  if (size && (least !== size || most !== size)) {
    throw new Error(`the shader needs subgroups of ${size}; these have ${least} to ${most}`);
  }
  return adapter.requestDevice({ requiredFeatures: description.features });
}

export function compile(device, code, description) {
  const compute = {
    module: device.createShaderModule({ code }),
    entryPoint: description.entry_point,
  };
  return device.createComputePipelineAsync({ layout: "auto", compute });
}

// The uniform buffer's bytes. Each array starts where its buffer does.
export function packArguments(description, grid, scalars) {
  const view = new DataView(new ArrayBuffer(description.arguments_bytes));
  description.arguments.forEach(({ name, kind, dtype, offset, low, high, multiple_of }, index) => {
    const value = { grid: grid[index] ?? 1, start: 0, scalar: scalars[name] }[kind];
    if (value === undefined) throw new Error(`the shader needs ${name}`);
    const outside = value < (low ?? -Infinity) || value > (high ?? Infinity);
    if (outside || (dtype !== "f32" && value % multiple_of !== 0)) {
      throw new Error(`${name} is ${value}, not a multiple of ${multiple_of} from ${low} to ${high}`);
    }
    view[`set${TYPES[dtype]}`](offset, value, true);
    if (dtype !== "f32" && view[`get${TYPES[dtype]}`](offset, true) !== value) {
      throw new Error(`${name} is ${value}, which ${dtype} does not hold`);
    }
  });
  return new Uint8Array(view.buffer);
}

// Shaders read whole items of up to 16 bytes, so the size is rounded up to that.
export function upload(device, data, usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC) {
  const size = Math.max(Math.ceil(data.byteLength / 16), 1) * 16;
  const buffer = device.createBuffer({ size, usage, mappedAtCreation: true });
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  new Uint8Array(buffer.getMappedRange()).set(bytes);
  buffer.unmap();
  return buffer;
}

// `buffers` are in the order of their bindings, from 1 on.
export async function launch(device, pipeline, description, argumentBytes, buffers) {
  device.pushErrorScope("validation"); // WebGPU drops a launch that is invalid, and throws nothing
  const [x, y, z] = new Int32Array(argumentBytes.slice(0, 12).buffer);
  const blocks = x * y * z;
  const bound = [upload(device, argumentBytes, GPUBufferUsage.UNIFORM), ...buffers];
  const entries = bound.map((buffer, binding) => ({ binding, resource: { buffer } }));
  const encoder = device.createCommandEncoder();
  const pass = encoder.beginComputePass();
  pass.setPipeline(pipeline);
  pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
  const row = description.dispatch_row;
  pass.dispatchWorkgroups(Math.min(blocks, row), Math.ceil(blocks / row));
  pass.end();
  device.queue.submit([encoder.finish()]);
  const error = await device.popErrorScope();
  if (error) throw new Error(error.message);
}

export async function download(device, buffer) {
  const usage = GPUBufferUsage.COPY_DST | GPUBufferUsage.MAP_READ;
  const copy = device.createBuffer({ size: buffer.size, usage });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
  device.queue.submit([encoder.finish()]);
  await copy.mapAsync(GPUMapMode.READ);
  const bytes = copy.getMappedRange().slice(0);
  copy.destroy();
  return bytes;
}
