"""Builds ``driver.c`` into a ``libcuda.so.1`` for the CUDA build of torch that this Python finds."""

import hashlib
import importlib.util
import re
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("driver.c")

#: What a function that ``driver.c`` leaves out does, by its name. The first match counts.
STUBS = {
    r"cuda(Stream|Device|Event)Synchronize": "null_sync",
    r"cudaMemset.*|cu(da)?(Graph)?Launch(Kernel.*)?|cublas(LtMatmul|.?(gemm|gemv|dot|Gemm|Dot).*)": "null_launch",
    r"cuda(Event|Stream)Create.*|cudaGraphInstantiate.*|cublas.*Create(_v2)?|__cudaGetKernel": "null_new_handle",
    r"cuCtxGetCurrent|cuDevicePrimaryCtxRetain|cuModule(LoadData|GetFunction)": "null_new_handle",
    r"cudaStreamGetPriority|cublasGet(Math|Pointer)Mode.*": "null_answer_zero",
    r"cu(da)?(Driver|Runtime)GetVersion": "null_version",
    r".*": "null_succeed",
}
#: Triton's launcher is compiled when it is first needed, so there is no file to read these from.
TRITON_CALLS = """
cuInit cuDriverGetVersion cuCtxGetCurrent cuCtxSetCurrent cuCtxGetLimit cuCtxSetLimit cuDevicePrimaryCtxRetain
cuModuleLoadData cuModuleGetFunction cuModuleUnload cuFuncSetAttribute cuFuncSetCacheConfig cuLaunchKernel
"""


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(parent):
    """The folder that holds the library. Its name changes with the sources and with torch's place."""
    torch, triton = (Path(importlib.util.find_spec(name).origin).parent for name in ("torch", "triton"))
    headers = torch.parent / "nvidia/cu13/include"
    if not headers.exists():
        raise SystemExit(f"the null driver needs a CUDA 13 build of torch, and {torch} is none")
    digest = hashlib.sha256(SOURCE.read_bytes() + Path(__file__).read_bytes() + bytes(torch)).hexdigest()
    folder = parent / digest[:12]
    if (folder / "libcuda.so").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    compiled = folder / "driver.o"
    output_of("cc", "-O1", "-fPIC", f"-I{headers}", f"-I{triton}/backends/nvidia/include", "-c", SOURCE, "-o", compiled)
    libraries = [torch / f"lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    called = re.findall(r"\b_*(?:cuda|cublas)[A-Z]\w+", output_of("nm", "--dynamic", "--undefined-only", *libraries))
    missing = {*called, *TRITON_CALLS.split()} - set(output_of("nm", "--defined-only", compiled).split())
    stubs = {name: next(stub for pattern, stub in STUBS.items() if re.fullmatch(pattern, name)) for name in missing}
    aliases = [f"-Wl,--defsym={name}={stub}" for name, stub in stubs.items()]
    output_of("cc", "-shared", compiled, *aliases, "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder
