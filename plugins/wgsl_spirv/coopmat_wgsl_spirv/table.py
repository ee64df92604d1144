"""A profile as a target: its limits, and a row for each product."""

from __future__ import annotations

import coopmat as cm
from coopmat import Role
from coopmat.sdk import Opaque
from coopmat_wgsl_spirv.profiles import Product, Profile

_INSTRUCTIONS = {
    "spirv": "OpCooperativeMatrixMulAddKHR",
    "wgsl": "subgroupMatrixMultiplyAccumulate",
}
_SOURCES = {"spirv": "SPV_KHR_cooperative_matrix", "wgsl": "chromium_experimental_subgroup_matrix"}


def target(name: str, profile: Profile) -> cm.Target:
    missing = [] if "f64" in profile.features else [cm.f64]
    missing += [] if "int64" in profile.features else [cm.i64, cm.u64]
    return cm.Target(
        name=name,
        description=profile.description,
        lanes=profile.lanes,  # type: ignore[arg-type]
        mma=tuple(_row(name, profile, product) for product in products(profile).values()),
        shared_bytes=profile.shared_bytes,
        max_threads=profile.max_threads,
        conversions=(cm.f16,),
        missing_types=tuple(missing),
        flushes_subnormals=not {("DenormPreserve", 32), ("DenormPreserve", 64)}
        <= profile.float_modes,
    )


def products(profile: Profile) -> dict[str, Product]:
    """Each product by the name of its row."""
    named = {
        f"{_INSTRUCTIONS[profile.language]}.{p.shape}.{p.a}.{p.b}.{p.acc}"
        + ".saturating" * p.saturating: p
        for p in profile.products
    }
    return dict(sorted(named.items()))


def _row(target: str, profile: Profile, product: Product) -> cm.MmaSpec:
    # Bytes are summed in i32 everywhere. A sum that wraps around has the same bits in u32.
    acc = cm.i32 if product.acc is cm.u32 and not product.saturating else product.acc
    types = zip(Role, (product.a, product.b, acc))
    return cm.MmaSpec(
        instruction=next(name for name, each in products(profile).items() if each == product),
        shape=product.shape,
        a=product.a,
        b=product.b,
        acc=acc,
        layouts={role: _layout(profile, role, product.shape, dtype) for role, dtype in types},
        saturating=product.saturating,
        archs=(target,),
        source=_SOURCES[profile.language],
    )


def _layout(profile: Profile, role: Role, shape: cm.Shape, dtype: cm.DType) -> cm.Layout:
    rows, cols = shape.of(role)
    # Vulkan asks for the lesser of 16 bytes and a row, or a column if those are contiguous.
    align = min(16, max(rows, cols) * dtype.itemsize)
    rules = Opaque(
        role=role,
        shape=shape,
        dtype=dtype,
        access="elements" if profile.language == "spirv" else "none",
        align=align,
        stride_align=align,
    )
    # One scrambling for all types, so that the simulator converts element by element.
    scrambled = cm.Layout.hidden(
        Opaque(role, shape, cm.f32, "none"), profile.lanes, max(rows * cols // profile.lanes, 1)
    )
    return cm.Layout(
        lane_bases=scrambled.lane_bases, element_bases=scrambled.element_bases, opaque=rules
    )


def retyped(target: cm.Target, layout: cm.Layout, dtype: cm.DType) -> cm.Layout | None:
    """The target's layout of the same role and shape for another type, if it has one."""
    assert layout.opaque
    role, shape = layout.opaque.role, layout.opaque.shape
    rows = (spec for spec in target.mma if spec.shape == shape and spec.dtype(role) is dtype)
    return next((spec.layout(role) for spec in rows), None)
