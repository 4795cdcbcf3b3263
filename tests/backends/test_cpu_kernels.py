import platform
import subprocess

import pytest


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has these kernels")
@pytest.mark.parametrize("instructions", ["avx2", "avx512", "avx512_vnni", "avx512_bf16"])
def test_wide_kernels_define_nothing_that_other_code_could_link_to(build_dir, instructions):
    """A shared inline function compiled here could win at link time, and crash older processors."""
    objects = list(build_dir.glob(f"src/backends/cpu/**/katydid_cpu_{instructions}.dir/**/*.o"))
    assert objects
    listing = subprocess.check_output(
        ["nm", "--demangle", "--defined-only", "--extern-only", *objects], text=True
    )
    symbols = [line for line in listing.splitlines() if "DW.ref.__gxx_personality" not in line]
    assert symbols
    assert [symbol for symbol in symbols if f"katydid::{instructions}::" not in symbol] == []
