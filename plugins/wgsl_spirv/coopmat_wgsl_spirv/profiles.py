"""What a shader may assume of a device. A profile is read from a device, or is one of `OFFLINE`."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from coopmat import DType, Shape, bf16, f16, f32, i8, i32, u8, u32

Feature = Literal[
    "f16",  # as a type in buffers and shared memory
    "int64",
    "f64",
    "int64_atomics",
    "fma",  # SPIR-V: an fma that is sure to be fused
    "subgroup_barrier",  # WGSL: wgpu's own, which the standard lacks
    "wgpu",  # WGSL in wgpu's dialect
    # Lavapipe runs a subgroup as one vector, and takes its barrier for the whole workgroup's.
    "lockstep",
]


class Product(NamedTuple):
    """A multiply-add of cooperative matrices, as a driver lists it."""

    shape: Shape
    a: DType
    b: DType
    acc: DType
    saturating: bool = False


@dataclass(frozen=True)
class Profile:
    language: Literal["spirv", "wgsl"]
    description: str = field(compare=False)
    lanes: int = 1  # the subgroup's size, or 1 where that cannot be fixed
    shared_bytes: int = 16 << 10
    max_threads: int = 128
    features: frozenset[Feature] = frozenset()
    products: frozenset[Product] = frozenset()
    # SPIR-V's execution modes for floats, each with a width that the device has it for.
    float_modes: frozenset[tuple[str, int]] = frozenset()


def _products(shapes: list[Shape], *types: tuple[DType, DType, DType]) -> frozenset[Product]:
    return frozenset(Product(shape, *each) for shape in shapes for each in types)


def _modes(**widths: tuple[int, ...]) -> frozenset[tuple[str, int]]:
    return frozenset((mode, bits) for mode, each in widths.items() for bits in each)


_HALVES = (f16, f16, f32), (f16, f16, f16)
_BYTES = (i8, i8, i32), (u8, u8, u32)
_ANY_BYTES = [(a, b, i32) for a, b in itertools.product((i8, u8), repeat=2)]
_ALL = (16, 32, 64)
_WIDE: frozenset[Feature] = frozenset({"f16", "int64", "f64", "int64_atomics"})
_CUBE_8, _CUBE_16 = Shape(8, 8, 8), Shape(16, 16, 16)
_AMD_BYTES = _products([_CUBE_16], *_ANY_BYTES)

_GPU = Profile(
    "spirv",
    "",
    lanes=32,
    shared_bytes=32 << 10,
    max_threads=1024,
    features=_WIDE,
    float_modes=_modes(SignedZeroInfNanPreserve=_ALL, RoundingModeRTE=_ALL, DenormPreserve=(16,)),
)
_WEBGPU = Profile("wgsl", "any WebGPU device", max_threads=256)
_WEBGPU_F16 = replace(_WEBGPU, description="WebGPU with shader-f16", features=frozenset({"f16"}))


def _dawn(device: str, lanes: int, products: frozenset[Product]) -> Profile:
    description = f"Dawn's subgroup matrices on {device}"
    return replace(_WEBGPU_F16, description=description, lanes=lanes, products=products)


OFFLINE = {
    "spirv": Profile("spirv", "any Vulkan 1.3 device, without cooperative matrices"),
    "spirv-nvidia": replace(
        _GPU,
        description="NVIDIA under Vulkan, from Turing on",
        shared_bytes=48 << 10,
        products=_products([_CUBE_16, Shape(16, 8, 16), Shape(16, 8, 8)], *_HALVES)
        | _products([Shape(16, 16, 32), Shape(16, 8, 32)], *_BYTES),
    ),
    "spirv-amd": replace(
        _GPU,
        description="AMD under Vulkan, from RDNA3 on",
        products=_products([_CUBE_16], *_HALVES)
        | _AMD_BYTES
        | {product._replace(saturating=True) for product in _AMD_BYTES},
    ),
    "spirv-intel": replace(
        _GPU,
        description="Intel Xe2 under Vulkan",
        lanes=16,
        features=frozenset({"f16"}),
        products=_products([Shape(8, 16, 16)], *_HALVES, (bf16, bf16, f32))
        | _products([Shape(8, 16, 32)], *_BYTES),
    ),
    "spirv-lavapipe": replace(
        _GPU,
        description="Mesa's software driver, on a CPU with 256-bit vectors",
        lanes=8,
        max_threads=256,
        features=_WIDE | {"lockstep"},
        products=_products([_CUBE_8], *_HALVES, *_BYTES),
        float_modes=_modes(SignedZeroInfNanPreserve=_ALL, RoundingModeRTE=_ALL),
    ),
    "wgsl": _WEBGPU,
    "wgsl-f16": _WEBGPU_F16,
    "wgsl-dawn-apple": _dawn(
        "Apple silicon", 32, _products([_CUBE_8], (f32, f32, f32), _HALVES[1])
    ),
    "wgsl-dawn-nvidia": _dawn("NVIDIA under Vulkan", 32, _products([_CUBE_16], *_HALVES)),
    "wgsl-dawn-lavapipe": _dawn("lavapipe", 8, _products([_CUBE_8], *_HALVES)),
}

KNOWN = dict(OFFLINE)  # and those of the devices that have been opened


def register(profile: Profile, device: str) -> str:
    """The name of a target for a device's profile: an offline one, if that is just the same."""
    own = f"{profile.language}-{device.replace(':', '')}"
    name = next((name for name, known in OFFLINE.items() if known == profile), own)
    KNOWN.setdefault(name, profile)
    return name
