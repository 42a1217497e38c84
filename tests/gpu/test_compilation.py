import sys

import pytest

from tests.training.commands import run


@pytest.mark.exhaustive
def test_every_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    settings = dict(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    lines = run(sys.executable, "-m", "tests.gpu.compile_all", 80, 90, **settings).splitlines()
    typed = "gather gather_backward filter weights_backward padded_backward score_pixels score_rows"
    kernels = [f"_{name} *{dtype}" for name in typed.split() for dtype in ("fp32", "fp16", "bf16")]
    kernels += ["_hash_columns *i32", "_choose *i64"]
    assert set(lines) >= {f"sm_{gpu} {kernel}" for gpu in (80, 90) for kernel in kernels}
