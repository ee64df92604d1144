"""The part of the driver API for tensor maps, clusters, and work beside a graph capture."""

import ctypes
from ctypes import POINTER, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
from cuda.bindings import driver as cu

import coopmat as cm
from coopmat_cuda_ptx.emulator import encode_tensor_map

from .api import Api, Handle, OutHandle, OutInt
from .kernels import Function
from .machine import CHIPS, Refusal, require

_LARGEST_CLUSTER = 8


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", Handle),
        ("attributes", POINTER(_Attribute)),
        ("count", c_uint),
    )

    @property
    def cluster(self):
        wanted = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        given = self.attributes[: self.count] if self.count else []
        assert all(attribute.id == wanted for attribute in given)
        return tuple(given[0].value[:3]) if given else (1, 1, 1)


class HopperApi(Api):
    version = cu.CUDA_VERSION
    map_bits = 0  # that a test wants set in each tensor map
    least_stride = 0  # that a test wants it to ask of one

    def cuDriverGetVersion(self, out: OutInt):
        out[0] = self.version

    def cuTensorMapEncodeTiled(
        self,
        out: c_void_p,
        data_type: c_int,
        rank: c_uint,
        address: Handle,
        extents: POINTER(c_uint64),
        strides: POINTER(c_uint64),
        box: POINTER(c_uint),
        steps: POINTER(c_uint),
        interleave: c_int,
        swizzle: c_int,
        promotion: c_int,
        fill: c_int,
    ):
        require(CHIPS[self._context().index].major >= 9, "NOT_SUPPORTED")
        require(out % 64 == 0 and strides[0] >= self.least_stride, "INVALID_VALUE")
        sizes = extents[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        try:
            data = encode_tensor_map(
                data_type, address, *sizes, interleave, swizzle, promotion, fill
            )
        except cm.ArgumentError as error:
            raise Refusal("INVALID_VALUE") from error
        marked = int.from_bytes(data, "little") | self.map_bits
        ctypes.memmove(out, marked.to_bytes(len(data), "little"), len(data))

    def cuFuncGetAttribute(self, out: OutInt, attribute: c_int, handle: Handle):
        assert attribute == cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
        out[0] = self._get(handle, Function).registers

    def _blocks_each(self, handle, threads, shared_bytes):
        function = self._get(handle, Function)
        room = CHIPS[function.context.index].shared_limit + 1024  # each block has 1 KiB reserved
        return min(room // (shared_bytes + 1024), 65536 // (threads * function.registers))

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, out: OutInt, handle: Handle, threads: c_int, shared_bytes: c_size_t
    ):
        out[0] = self._blocks_each(handle, threads, shared_bytes)

    def cuOccupancyMaxActiveClusters(self, out: OutInt, handle: Handle, config: POINTER(_Config)):
        given, chip = config[0], CHIPS[self._context().index]
        each = self._blocks_each(handle, given.block[0], given.shared_bytes)
        out[0] = each * chip.multiprocessors // given.cluster[0]

    def cuLaunchKernelEx(
        self, config: POINTER(_Config), handle: Handle, pointers: OutHandle, extra: OutHandle
    ):
        given, cluster = config[0], config[0].cluster
        require(not any(np.array(given.grid) % cluster), "INVALID_CLUSTER_SIZE")
        require(np.prod(cluster) <= _LARGEST_CLUSTER, "INVALID_CLUSTER_SIZE")
        sizes = *given.grid, *given.block, given.shared_bytes
        self.cuLaunchKernel(handle, *sizes, given.stream, pointers, extra)
        self.launches[-1].cluster = cluster

    def cuThreadExchangeStreamCaptureMode(self, mode: OutInt):
        mode[0], self.stack.capture_mode = self.stack.capture_mode, mode[0]

    def cuMemcpyHtoDAsync(self, address: Handle, host: c_void_p, size: c_size_t, stream: Handle):
        context, staged = self._context(), np.frombuffer(ctypes.string_at(host, size), np.uint8)
        context.enqueue(
            self._stream(stream), lambda: np.copyto(context.bytes_at(address, size), staged)
        )

    def cuMemcpyDtoHAsync(self, host: c_void_p, address: Handle, size: c_size_t, stream: Handle):
        context = self._context()
        context.enqueue(
            self._stream(stream),
            lambda: ctypes.memmove(host, context.bytes_at(address, size).ctypes.data, size),
        )
