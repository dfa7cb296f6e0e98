"""The kernel language, its arithmetic, and the cache of compiled code."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from instep._engines.cpu.kernels import tiles
from instep._engines.cpu.kernels.activations import operand, sigmoid, tanh
from instep._engines.cpu.kernels.calls import Compiled, Filled
from instep._jit import compiler
from instep._jit.flow import Record, spans
from instep._jit.target import this_cpu
from instep._jit.values import Int, Reals


class Numbers(Record):
    count: Int
    given: Reals
    out: Reals


def three_functions(job: Numbers):
    for at, width in spans(job.count):
        for index, function in enumerate([sigmoid, tanh, operand]):
            job.out[index * job.count + at] = function(job.given[at, width])


def evaluate(x, precision):
    out = x.new_empty(3, len(x))
    cpu = this_cpu(precision)  # Operands are rounded only where the CPU has no instruction for them.
    target = replace(cpu, features=cpu.features.replace("+avx512bf16", "-avx512bf16"))
    Compiled(three_functions, target)([Filled(Numbers, count=len(x), given=x, out=out)])
    return out


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_CACHE", str(tmp_path))
    yield
    compiler.load.cache_clear()


def both_signs(low, high, dtype):
    sizes = torch.logspace(low, high, 20_001, dtype=dtype)
    return torch.cat([sizes, -sizes, torch.tensor([0, torch.inf, -torch.inf, torch.nan], dtype=dtype)])


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("fp64", torch.float64)])
def test_activations_are_accurate_to_rounding(precision, dtype):
    x, eps = both_signs(-20, 4, dtype), torch.finfo(dtype).eps
    sigmoids, tanhs, same = evaluate(x, precision).double()
    torch.testing.assert_close(sigmoids, x.double().sigmoid(), rtol=3 * eps, atol=eps / 100, equal_nan=True)
    torch.testing.assert_close(tanhs, x.double().tanh(), rtol=3 * eps, atol=0, equal_nan=True)
    torch.testing.assert_close(same, x.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_operands_round_exactly_as_the_16_bit_types_do(precision, dtype):
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65519.0, 65520.0, 2.0**-25])
    x = torch.cat([both_signs(-30, 29, torch.float32), ties])
    torch.testing.assert_close(evaluate(x, precision)[2], x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_the_callers_subnormals_survive_a_kernel():
    evaluate(torch.zeros(3), "fp32")
    assert sys.float_info.min / 4 > 0


def reload_and_check():
    compiler.load.cache_clear()
    assert evaluate(torch.zeros(1), "fp32")[0] == 0.5


def test_a_warm_cache_compiles_nothing(monkeypatch):
    reload_and_check()
    monkeypatch.delattr(compiler, "optimized")
    reload_and_check()


@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_cache_file_is_replaced(tmp_path, kept):
    reload_and_check()
    (file,) = (tmp_path / "kernels").iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:kept])
    reload_and_check()
    assert file.read_bytes() == whole


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "kernels").write_text("a file where the folder should be")
    reload_and_check()


def test_another_cpu_gets_another_file(tmp_path):
    here = this_cpu("fp32")
    for target in (here, replace(here, cpu="generic", features="")):
        compiler.load(three_functions, target)
    assert len(list((tmp_path / "kernels").iterdir())) == 2


@pytest.mark.slow
def test_ranks_that_start_at_once_share_one_file_and_import_no_numba(tmp_path):
    script = (
        "import sys; from instep._engines.cpu.kernels import head; from instep._jit import compiler, target;"
        "assert compiler.load(head.head_alone, target.this_cpu('fp32')).get_function_address('run');"
        "assert 'numba' not in sys.modules"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", script], env=os.environ) for _ in range(3)]
    assert [rank.wait(120) for rank in ranks] == [0, 0, 0]
    assert len(list((tmp_path / "kernels").iterdir())) == 1


@pytest.mark.slow
@pytest.mark.skipif(not this_cpu("fp32").triple.startswith("x86_64"), reason="compiles for x86")
def test_avx512_code_fills_the_wide_registers():
    server = replace(this_cpu("fp32"), cpu="sapphirerapids", features="", vector_bytes=64, registers=32)
    assembly = compiler.machine(server).emit_assembly(compiler.optimized(tiles.lstm, server))
    product = assembly[assembly.index("\n_product:") :].split(".Lfunc_end")[0]
    multiplies = [line for line in product.splitlines() if "vfmadd" in line]
    assert len(multiplies) >= 6 * 4 * 4
    assert all("%zmm" in line and "%rsp" not in line for line in multiplies)
