"""The numbers of the SPIR-V names that the emitter uses, from the specification."""

# fmt: off
OPCODES = {
    "Name": 5, "Extension": 10, "ExtInstImport": 11, "ExtInst": 12, "MemoryModel": 14,
    "EntryPoint": 15, "ExecutionMode": 16, "Capability": 17,
    "TypeVoid": 19, "TypeBool": 20, "TypeInt": 21, "TypeFloat": 22, "TypeVector": 23,
    "TypeArray": 28, "TypeRuntimeArray": 29, "TypeStruct": 30, "TypePointer": 32,
    "TypeFunction": 33, "ConstantTrue": 41, "ConstantFalse": 42, "Constant": 43,
    "Function": 54, "FunctionEnd": 56, "Variable": 59, "Load": 61, "Store": 62, "AccessChain": 65,
    "Decorate": 71, "MemberDecorate": 72, "CompositeConstruct": 80, "CompositeExtract": 81,
    "ConvertFToU": 109, "ConvertFToS": 110, "ConvertSToF": 111, "ConvertUToF": 112,
    "UConvert": 113, "SConvert": 114, "FConvert": 115, "Bitcast": 124,
    "FNegate": 127, "IAdd": 128, "FAdd": 129, "ISub": 130, "FSub": 131, "IMul": 132, "FMul": 133,
    "UDiv": 134, "SDiv": 135, "FDiv": 136, "UMod": 137, "SRem": 138,
    "LogicalNotEqual": 165, "LogicalOr": 166, "LogicalAnd": 167, "LogicalNot": 168, "Select": 169,
    "IEqual": 170, "INotEqual": 171, "ULessThan": 176, "SLessThan": 177, "ULessThanEqual": 178,
    "SLessThanEqual": 179, "FOrdEqual": 180, "FOrdLessThan": 184, "FOrdLessThanEqual": 188,
    "ShiftRightLogical": 194, "ShiftRightArithmetic": 195, "ShiftLeftLogical": 196,
    "BitwiseOr": 197, "BitwiseXor": 198, "BitwiseAnd": 199, "Not": 200, "ControlBarrier": 224,
    "MemoryBarrier": 225,
    "AtomicLoad": 227, "AtomicStore": 228, "AtomicExchange": 229, "AtomicCompareExchange": 230,
    "AtomicIAdd": 234, "AtomicUMin": 237, "AtomicUMax": 239, "AtomicAnd": 240, "AtomicOr": 241,
    "AtomicXor": 242, "LoopMerge": 246, "SelectionMerge": 247, "Label": 248, "Branch": 249,
    "BranchConditional": 250, "Return": 253, "GroupNonUniformShuffle": 345, "FmaKHR": 4427,
    "TypeCooperativeMatrixKHR": 4456, "CooperativeMatrixLoadKHR": 4457,
    "CooperativeMatrixStoreKHR": 4458, "CooperativeMatrixMulAddKHR": 4459,
    "CooperativeMatrixLengthKHR": 4460,
}

# No name that we use has two meanings, so one table serves for every kind of operand.
ENUMERANTS = {
    # Capabilities
    "Shader": 1, "Float16": 9, "Float64": 10, "Int64": 11, "Int64Atomics": 12, "Int8": 39,
    "GroupNonUniform": 61, "GroupNonUniformShuffle": 65, "StorageBuffer16BitAccess": 4433,
    "VulkanMemoryModel": 5345, "CooperativeMatrixKHR": 6022, "FMAKHR": 6030,
    "BFloat16TypeKHR": 5116, "BFloat16CooperativeMatrixKHR": 5118,
    # The module
    "Logical": 0, "Vulkan": 3, "GLCompute": 5, "LocalSize": 17, "None": 0, "BFloat16KHR": 0,
    # Storage classes
    "Input": 1, "Uniform": 2, "Workgroup": 4, "Function": 7, "StorageBuffer": 12,
    # Decorations and built-ins
    "Block": 2, "ArrayStride": 6, "BuiltIn": 11, "Aliased": 20, "NonWritable": 24, "Binding": 33,
    "DescriptorSet": 34, "Offset": 35, "NoContraction": 42,
    "WorkgroupId": 26, "LocalInvocationIndex": 29, "SubgroupId": 40,
    "SubgroupLocalInvocationId": 41,
    # Operands of memory accesses and of a multiply-add
    "NonPrivatePointer": 32, "NoneKHR": 0, "MatrixASignedComponentsKHR": 1,
    "MatrixBSignedComponentsKHR": 2, "MatrixCSignedComponentsKHR": 4,
    "MatrixResultSignedComponentsKHR": 8, "SaturatingAccumulationKHR": 16,
    # GLSL.std.450
    "RoundEven": 2, "Trunc": 3, "FAbs": 4, "SAbs": 5, "Floor": 8, "Ceil": 9, "Sqrt": 31,
    "FMin": 37, "UMin": 38, "SMin": 39, "FMax": 40, "UMax": 41, "SMax": 42, "Fma": 50,
    "UnpackHalf2x16": 62,
}
# fmt: on

# Except these, which are both a capability and an execution mode.
FLOAT_MODES = {
    "DenormPreserve": (4464, 4459),
    "SignedZeroInfNanPreserve": (4466, 4461),
    "RoundingModeRTE": (4467, 4462),
}
