"""What the kernels are compiled for: a precision, and the vector registers of a CPU."""

from dataclasses import dataclass
from functools import cache

from llvmlite import binding

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    precision: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    flushes_subnormals: bool = True

    @property
    def real_bytes(self) -> int:
        return 8 if self.precision == "fp64" else 4

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.real_bytes

    @property
    def panel(self) -> int:
        """Columns in a product's register block. With its 6 rows, the sums fill 3/4 of the registers."""
        return self.lanes * self.registers // 8

    @property
    def padding(self) -> int:
        """Added to a row whose length is a power of two, so that a column does not crowd one cache set."""
        return CACHE_LINE // self.real_bytes

    @property
    def multiplies_pairs(self) -> bool:
        """Whether products use AVX-512's bf16 instruction, which takes two numbers in each lane."""
        return self.precision == "bf16" and self.vector_bytes == 64 and self.has("avx512bf16")

    @property
    def emulates(self) -> bool:
        """Whether operands are only rounded to 16 bits, and then multiplied in float32."""
        return self.precision in ("bf16", "fp16") and not self.multiplies_pairs

    @property
    def outruns_torch(self) -> bool:
        """torch's library of products takes no AVX-512 on AMD's CPUs, and has half the kernels' rate."""
        return self.cpu.startswith("znver") and self.vector_bytes == 64

    def has(self, *features: str) -> bool:
        """Any of these, by LLVM's names."""
        return any(f"+{feature}" in self.features.split(",") for feature in features)

    def whole_panels(self, columns: int) -> int:
        return -(-columns // self.panel) * self.panel


@cache
def this_cpu(precision: str) -> Target:
    triple = binding.get_process_triple()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask on some systems; the CPU's name then implies its features
        features = ""
    has = features.split(",")
    vector_bytes = 64 if "+avx512f" in has else 32 if "+avx" in has else 16
    registers = 16 if triple.startswith("x86_64") and vector_bytes < 64 else 32
    precision = "bf16" if precision == "amp" else precision
    return Target(precision, triple, binding.get_host_cpu_name(), features, vector_bytes, registers)
